"""The fault tests again, on our paths: all of them with SELVEDGE_TEST_RDMA=card, and otherwise a few."""

import pytest

from faults import test_comings, test_deaths, test_homes, test_running_out, test_steady, test_strangers, test_waiting

from .networks import CHOICE

FEW = {
    "test_messages_that_arrived_outlive_a_killed_sender",
    "test_a_burst_leaves_though_its_sender_never_calls_again",
    "test_a_death_wakes_a_sleeper",
}
# The software card keeps a file that only its user may write, and names processes by their ids.
BEYOND_THE_CARD = {
    "test_a_tiny_dev_shm_is_enough_and_nothing_is_left",
    "test_separate_pid_namespaces",
    "test_many_processes_exchange_with_one",
    "test_all_exchange_with_all",
}


@pytest.fixture(autouse=True)
def within_reach(request, path):
    if path != "udp" and request.node.originalname in BEYOND_THE_CARD:
        pytest.skip("the software card cannot run this")


def applies(name, test):
    names_its_paths = any("transport" in mark.args[:1] for mark in getattr(test, "pytestmark", []))
    wanted = CHOICE == "card" or name in FEW
    return name.startswith("test_") and wanted and not names_its_paths


for module in (test_comings, test_deaths, test_homes, test_running_out, test_steady, test_strangers, test_waiting):
    globals().update({name: test for name, test in vars(module).items() if applies(name, test)})
