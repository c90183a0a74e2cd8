import pytest

from harness import Sandbox, Unavailable


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One sandbox for a whole module, since the cases are many and short."""
    try:
        box = Sandbox(tmp_path_factory.mktemp("host"))
    except Unavailable as reason:
        pytest.skip(str(reason))
    with box:
        yield box
