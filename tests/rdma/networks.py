"""The networks that the tests run on."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from harness import OPENMPI, Host, Sandbox, compile_c
from harness.sandbox import Word

# "card" for the software card, or the paths of this machine's real devices, such as "rc,ud".
# Without it, a quick part runs on the software card.
CHOICE = os.environ.get("SELVEDGE_TEST_RDMA", "")
REAL = [] if CHOICE in ("", "card") else CHOICE.split(",")
SOFT_DEVICES = {"rc": "soft_ib", "ud": "soft_ib", "mlx5": "soft_ib", "efa": "soft_efa"}
only_on_the_card = pytest.mark.skipif(bool(REAL), reason="needs the software card")


@functools.cache
def card_library() -> Path:
    if not list(Path("/usr/lib").glob("*/libmlx5.so")):
        pytest.skip("the software card needs libibverbs-dev and ibverbs-providers")
    sources = sorted((Path(__file__).parent / "card").glob("*.c"))
    return compile_c(*sources, flags=["-shared", "-fPIC", "-fvisibility=hidden"], name="libsoft-card.so")


def software_card(sandbox: Sandbox) -> dict[str, Word]:
    """Gives a program every device of the software card."""
    return {"LD_PRELOAD": card_library(), "SOFT_CARD_FABRIC": sandbox.folder / "fabric"}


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
        if not REAL and self.path in SOFT_DEVICES:
            self.env |= software_card(self.sandbox) | {"SELVEDGE_RDMA_DEVICE": SOFT_DEVICES[self.path]}

    def with_writes(self) -> dict[str, Word]:
        """Debian's libefa cannot write to a peer. The one that comes with the tests' Open MPI can."""
        if REAL or self.path != "efa":
            return {}
        newer = [OPENMPI / "lib" / name for name in ("libibverbs.so.1", "libefa.so.1")]
        return {"LD_PRELOAD": ":".join(map(str, [card_library(), *newer]))}

    def lose(self, percent: int, host: Host | None = None) -> None:
        """Drop packets, where the test can. A guest has its own option for that."""
        if self.path == "udp":
            (host or self.sandbox).shell(
                "nft add table inet loss; nft add chain inet loss in '{ type filter hook input priority 0; }';"
                f"nft add rule inet loss in meta l4proto udp numgen random mod 100 '<=' {percent - 1} drop"
            )
        self.env["SOFT_CARD_LOSS"] = percent


PATHS = REAL or ["udp", *SOFT_DEVICES]
