"""Runs each test on each path. The fault tests' actors get the same settings."""

import pytest

from faults.cast import Cast
from faults.conftest import within  # noqa: F401
from harness import FACES
from harness.process import PATIENCE

from .networks import CHOICE, PATHS, REAL, Network


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def network(sandbox, path):
    return Network(sandbox, path)


@pytest.fixture(params=FACES if CHOICE else ["fabric"])
def face(request):
    return request.param


@pytest.fixture
def cast(sandbox, face, network, soak):
    cast = Cast(sandbox, face, "tcp", patience=5 * PATIENCE if soak or REAL else PATIENCE)
    cast.transport = network.path
    cast.env |= network.env
    return cast
