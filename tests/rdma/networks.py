"""The networks that the tests run on."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from harness import Host, Sandbox, compile_c
from harness.sandbox import Word

# "fake", or the paths of this machine's real devices, such as "rc,ud". Without it, a quick part runs as on "fake".
CHOICE = os.environ.get("SELVEDGE_TEST_RDMA", "")
REAL = [] if CHOICE in ("", "fake") else CHOICE.split(",")
FAKE_DEVICES = {"rc": "fake_ib", "ud": "fake_ib", "efa": "fake_efa"}
only_on_fakes = pytest.mark.skipif(bool(REAL), reason="needs the fake devices")


@functools.cache
def fake_library() -> Path:
    if not Path("/usr/include/infiniband/efadv.h").exists():
        pytest.skip("the fake devices need the headers of libibverbs-dev")
    sources = sorted((Path(__file__).parent / "fake").glob("*.c"))
    return compile_c(*sources, flags=["-shared", "-fPIC", "-Wl,-Bsymbolic"], name="libfake-verbs.so")


def fake_devices(sandbox: Sandbox) -> dict[str, Word]:
    """Gives a program every fake device."""
    return {"SELVEDGE_VERBS_LIBRARY": fake_library(), "FAKE_VERBS_FABRIC": sandbox.folder / "fabric"}


def traffic(folder: Path) -> list[dict[str, dict[str, int]]]:
    """For each worker that has closed, what each path carried to other workers."""
    workers = [json.loads(file.read_text())["paths"] for file in sorted(folder.glob("*-*.json"))]
    return [{name: it for name, it in paths.items() if it["frames_sent"] and name != "self"} for paths in workers]


def rails(inspected: dict[str, Any]) -> list[dict[str, Any]]:
    """The rails of all peers, in what `selvedge inspect --json` has printed."""
    return [rail for worker in inspected["workers"] for peer in worker["peers"] for rail in peer["rails"]]


@dataclass
class Network:
    """One path, and the settings that allow no other."""

    sandbox: Sandbox
    path: str

    def __post_init__(self) -> None:
        self.env: dict[str, Word] = {"SELVEDGE_TRANSPORTS": self.path}
        if not REAL and self.path in FAKE_DEVICES:
            self.env |= fake_devices(self.sandbox) | {"SELVEDGE_RDMA_DEVICE": FAKE_DEVICES[self.path]}

    def lose(self, percent: int, host: Host | None = None) -> None:
        """Drop packets, where the test can. A guest has its own option for that."""
        if self.path == "udp":
            (host or self.sandbox).shell(
                "nft add table inet loss; nft add chain inet loss in '{ type filter hook input priority 0; }';"
                f"nft add rule inet loss in meta l4proto udp numgen random mod 100 '<=' {percent - 1} drop"
            )
        self.env["FAKE_VERBS_LOSS"] = percent


PATHS = REAL or ["udp", *FAKE_DEVICES]
