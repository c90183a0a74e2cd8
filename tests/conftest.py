"""Fixtures and options that every program test shares."""

import pytest

from harness import Sandbox, Unavailable
from harness.paths import SANITIZER


def pytest_configure(config):
    config.addinivalue_line("markers", "unsanitized(reason): cannot run on libraries that are built with a sanitizer")


def pytest_runtest_setup(item):
    if SANITIZER and (marker := item.get_closest_marker("unsanitized")):
        pytest.skip(marker.args[0])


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


def pytest_terminal_summary(terminalreporter):
    """A soak run ends with the figures that its tests recorded."""
    if terminalreporter.config.getoption("--soak"):
        for report in terminalreporter.getreports("passed"):
            for _, figures in report.user_properties:
                terminalreporter.write_line(f"{report.head_line}: {figures}")
