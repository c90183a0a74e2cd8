"""Narrow a test to the interfaces or paths where it applies."""

import pytest

from .cast import TRANSPORTS

fabric_only = pytest.mark.parametrize("face", ["fabric"])
shm_only = pytest.mark.parametrize("transport", ["shm"])
network_only = pytest.mark.parametrize("transport", [name for name in TRANSPORTS if name != "shm"])
