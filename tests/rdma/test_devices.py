"""GPU memory on cards: the fake drivers on the software card."""

import pytest

from gpu.drivers import on_fakes
from gpu.test_faces import cases, with_libfabric

from .networks import Network, only_on_the_card

pytestmark = only_on_the_card


@pytest.mark.parametrize("case", cases("cards"))
def test_cuda_memory(sandbox, case):
    env = on_fakes("cuda") | Network(sandbox, "rc").env | {"SOFT_CARD_PEERMEM": 1}
    assert sandbox.run(with_libfabric("cards"), case, env=env).stdout == "passed\n"


def test_level_zeros_pools(sandbox):
    env = on_fakes("ze") | Network(sandbox, "rc").env
    assert sandbox.run(with_libfabric("cards"), "memory_that_a_card_would_miss_is_staged", env=env).stdout == "passed\n"
