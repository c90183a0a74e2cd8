"""`selvedge perf`. These check that it measures, not what."""

import csv
from xml.etree import ElementTree

import pytest

from .support import document

QUICK = ["--time", "2ms", "--warmup", "1ms", "--no-pin"]
EVERY_OP = ["--op", "send,tagged,read,write,read-pages,write-pages,atomic", "--pages", "9"]


@pytest.mark.parametrize("ways", [[], ["--both"]], ids=["one-way", "both"])
def test_every_operation_is_measured_on_shm_and_tcp(sandbox, tool, ways):
    rows = document(sandbox.run(tool, "perf", *EVERY_OP, "--sizes", "0,8,200k", *ways, *QUICK, "--json"))["results"]
    steps = [(op, size) for op in EVERY_OP[1].split(",")[:-1] for size in [0, 8, 204800]] + [("atomic", 8)]
    assert [(row["path"], row["op"], row["size"]) for row in rows] == [(p, *s) for p in ["shm", "tcp"] for s in steps]
    for row in rows:
        assert 0 < row["p50_us"] <= row["p99_us"] <= row["p999_us"]
        assert row["messages_per_second"] > 0


def test_csv_and_plot_between_hosts(sandbox, tool):
    server = sandbox.spawn(tool, "perf", "--listen")
    options = ["--connect", sandbox.address, "--sizes", "8,4k", "--csv", "--plot", "out.svg", *QUICK]
    rows = list(csv.DictReader(sandbox.remote.run(tool, "perf", *options).stdout.splitlines()))
    server.wait()
    assert [(row["path"], row["size"]) for row in rows] == [("tcp", "8"), ("tcp", "4096")]
    points = ElementTree.parse(sandbox.folder / "out.svg").findall(".//{http://www.w3.org/2000/svg}circle")
    assert len(points) == 3 * len(rows)
