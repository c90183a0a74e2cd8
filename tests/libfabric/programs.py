"""Finds, builds and runs the cases of the C programs in this folder. A case is named `program.case`."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness import Host, Result, compile_c, staged

FOLDER = Path(__file__).parent
PATHS = ["shm", "tcp"]


def cases(*programs: str) -> list[str]:
    sources = {program: (FOLDER / f"{program}.c").read_text() for program in programs}
    return [
        f"{program}.{name}" for program in programs for name in re.findall(r"^CASE\((\w+)\)", sources[program], re.M)
    ]


def build(*sources: Path) -> Path:
    return compile_c(*sources, libs=["fabric"])


def run_case(
    host: Host,
    case: str,
    env: Mapping[str, str | Path] | None = None,
    wrapper: Sequence[str] = (),
    build: Callable[..., Path] = build,
) -> Result:
    """Run a case, which must pass."""
    program, name = case.split(".")
    result = host.run(*wrapper, build(FOLDER / f"{program}.c", FOLDER / "support.c"), name, env=env)
    assert "passed" in result.stdout
    return result


def preloaded() -> dict[str, Path]:
    """The environment for upstream's own programs, whose RPATH would otherwise win."""
    return {"LD_PRELOAD": staged("fabric")}
