"""Counts the instructions of a small send and its receive, through each interface, and compares with gauge.json."""

import argparse
import json
import platform
import re
import sys
from collections import Counter
from pathlib import Path

from gpu.drivers import on_fakes
from harness import FACES, ROOT, compile_on_face
from rdma.networks import Network

from .running import sandbox

BASELINE = Path(__file__).with_name("gauge.json")
TOLERANCE = 0.03
BESIDE_GPUS = 0.05  # the most that host traffic may pay for their drivers
# Each name, with its interface and the program's options.
CASES = {"-".join([face, *options]): (face, options) for options in ([], ["early"], ["gpu"]) for face in FACES}
BATCHES, ROUNDS = 24, 256  # a batch is a whole number of turns of the ring


def outside(profile: str, program: Path) -> int:
    """The instructions that a callgrind profile has in objects other than `program`."""
    counts: Counter[str] = Counter()
    current = ""
    for line in re.sub(r"^calls=.*\n.*\n", "", profile, flags=re.M).splitlines():
        if line.startswith("ob="):
            current = line[3:]
        elif cost := re.fullmatch(r"\d+ (\d+)", line):
            counts[current] += int(cost[1])
    return counts.total() - counts[str(program)]


def count(face: str, options: list[str], path: str = "shm", within: str = "batch") -> float:
    """The least of many batches, which leaves out those that paid for warming up or for losing the core."""
    program = compile_on_face(face, ROOT / "tests/faults/steady.c")
    flags = [
        f"--toggle-collect={within}",
        "--zero-before=batch",
        "--dump-after=batch",
        "--compress-strings=no",
        "--compress-pos=no",
    ]
    command = ["valgrind", "--tool=callgrind", "--fair-sched=yes", "--callgrind-out-file=profile", *flags]
    batches = BATCHES if path == "shm" else 2
    with sandbox() as box:
        env = Network(box, path).env | (on_fakes("cuda") if "gpu" in options else {})
        box.run(*command, program, batches, ROUNDS, *options, env=env, timeout=300)
        counts = [outside(file.read_text(), program) for file in box.folder.glob("profile.*")]
    if len(counts) != batches or not min(counts):
        raise RuntimeError(f"callgrind did not see every batch: {counts}")
    return round(min(counts) / (2 * ROUNDS), 1)


def is_mlx5_lean() -> bool:
    """Compares a small send on the software card, through the provider and directly."""
    shares = []
    for part, within in (("in all", "ucp_tag_send_nbx"), ("to post its packet", "*Device>::send")):
        rc, mlx5 = (count("ucp", [], path, within) for path in ("rc", "mlx5"))
        print(f"a send {part}: {mlx5} instructions on mlx5, {mlx5 / rc:.0%} of the {rc} on rc")
        shares.append(mlx5 / rc)
    return shares[-1] <= 0.5


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gauge ARGS=", description=__doc__)
    parser.add_argument("--update", action="store_true", help="store the counts as the baseline")
    update = parser.parse_args().update
    baselines = json.loads(BASELINE.read_text())
    stored, counts = baselines.get(platform.machine(), {}), {name: count(*case) for name, case in CASES.items()}
    for name, instructions in counts.items():
        change = f"{instructions / stored[name] - 1:+.1%} on {stored[name]}" if name in stored else "no baseline"
        print(f"{name}: {instructions} instructions for a send and its receive ({change})")
    if any(counts[f"{face}-gpu"] > counts[face] * (1 + BESIDE_GPUS) for face in FACES):
        print(f"GPU drivers cost host traffic over {BESIDE_GPUS:.0%}.", file=sys.stderr)
        return 1
    if not is_mlx5_lean():
        print("Posting on mlx5 takes more than half of what it takes on rc.", file=sys.stderr)
        return 1
    if update:
        BASELINE.write_text(json.dumps(baselines | {platform.machine(): counts}, indent=2) + "\n")
    elif any(counts[name] > baseline * (1 + TOLERANCE) for name, baseline in stored.items()):
        print(f"That is over {TOLERANCE:.0%} more. If it is worth it, run `make gauge ARGS=--update`.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
