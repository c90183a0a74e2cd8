"""Compares 64 MiB messages between two local processes with the driver's own copy, for each kind and way."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from harness import staged

TARGET = 0.9


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def message_speed(kind: str, way: str) -> float:
    options = ["--memory", kind, "--way", way, "--sizes", "64M", "--transport", "shm", "--time", "1s", "--json"]
    return float(json.loads(output(staged("tool"), "perf", *options))["results"][0]["bytes_per_second"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copy_speed", type=Path, help="the example of that name in the memory crate")
    copies = [line.split() for line in output(parser.parse_args().copy_speed).splitlines()]
    if not copies:
        print("There is no device to measure.", file=sys.stderr)
        return 2
    print("kind  way   driver GB/s  Selvedge GB/s  share")
    shares = []
    for kind, way, driver in copies:
        ours = message_speed(kind, way)
        shares.append(ours / float(driver))
        verdict = "" if shares[-1] >= TARGET else f"  below {TARGET:.0%}"
        print(f"{kind:6}{way:6}{float(driver) / 1e9:11.2f}{ours / 1e9:15.2f}{shares[-1]:7.0%}{verdict}", flush=True)
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
