"""The cases of one_sided.c, and what else depends on the target's hardware keys."""

import re
from pathlib import Path

import pytest

from faults.cast import MIB, greet
from libfabric.programs import FOLDER, build

from .test_cards import fabric_only, on_rc, with_copies

SOURCE = Path(__file__).parent / "one_sided.c"


@with_copies
@pytest.mark.parametrize("case", re.findall(r"^CASE\((\w+)\)", SOURCE.read_text(), re.M))
def test_case(sandbox, network, case):
    env = network.env | network.with_writes()
    assert sandbox.run(build(SOURCE, FOLDER / "support.c"), case, env=env).stdout == "passed\n"


@on_rc
@fabric_only
def test_each_region_under_one_key_becomes_one_sided(cast):
    cast.env["ONE_KEY"] = 1
    initiator, target = cast.actor(), cast.actor()
    greet(initiator, target)
    for _ in range(12):
        region = target.register(MIB)
        words = {"key": region["key"], "size": MIB}
        for _ in range(4):
            initiator.start("write", target, **words).succeed()
        target.stop()
        initiator.start("write", target, **words).succeed()
        target.resume()
        target.ask("unregister", region=region["region"])
