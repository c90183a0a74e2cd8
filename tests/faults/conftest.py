"""Runs each test through each interface on each path. A test narrows that by parametrising `face` or `transport`."""

import contextlib
import time

import pytest

from harness import FACES
from harness.process import PATIENCE

from .cast import TRANSPORTS, Cast


@pytest.fixture(params=FACES)
def face(request):
    return request.param


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def cast(sandbox, face, transport, soak):
    return Cast(sandbox, face, transport, patience=5 * PATIENCE if soak else PATIENCE)


@pytest.fixture
def within(soak):
    """A time that is promised. Only a soak run, which has the machine to itself, holds us to it."""

    @contextlib.contextmanager
    def bound(seconds):
        start = time.monotonic()
        yield
        assert not soak or time.monotonic() - start < seconds

    return bound
