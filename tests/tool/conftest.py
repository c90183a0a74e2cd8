import pytest

from harness import staged


@pytest.fixture
def tool():
    return staged("tool")
