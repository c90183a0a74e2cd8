"""Fixtures and options that every program test shares."""

import pytest

from harness import Sandbox, Unavailable


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the fault tests at their full counts")


@pytest.fixture
def soak(request):
    return request.config.getoption("--soak")


@pytest.fixture
def sandbox(tmp_path):
    try:
        box = Sandbox(tmp_path)
    except Unavailable as reason:
        pytest.skip(str(reason))
    with box:
        yield box
