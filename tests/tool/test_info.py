"""`selvedge info`, and the help of every command."""

import pytest

from .support import document


def by_name(items):
    return {item["name"]: item for item in items}


def test_info_shows_what_settings_change_and_where_they_came_from(sandbox, tool):
    env = {"SELVEDGE_TRANSPORTS": "tcp", "SELVEDGE_RENDEZVOUS_THRESHOLD": "32k", "FI_TCP_IFACE": "eth0"}
    info = document(sandbox.run(tool, "info", "--json", env=env))
    transports, settings = by_name(info["transports"]), by_name(info["settings"])
    assert not transports["shm"]["available"] and "add shm to SELVEDGE_TRANSPORTS" in transports["shm"]["detail"]
    assert transports["tcp"]["protocols"][-1] == {"from": 32768, "name": "rendezvous, streamed"}
    assert [(it["name"], it["address"]) for it in info["interfaces"]] == [("eth0", "10.77.0.1/24")]
    origins = [settings[f"SELVEDGE_{name}"]["origin"] for name in ("TRANSPORTS", "INTERFACES", "KEY")]
    assert origins == ["environment", "FI_TCP_IFACE", "default"]
    assert [kind["name"] for kind in info["device_memory"] if kind["detail"]] == ["cuda", "ze", "rocm"]


def test_info_explains_mistakes_and_hides_the_key(sandbox, tool):
    env = {"SELVEDGE_INTERFACES": "eth9", "SELVEDGE_TRANSPORT": "tcp", "SELVEDGE_KEY": "hunter2"}
    result = sandbox.run(tool, "info", env=env, check=False)
    assert result.returncode == 2 and "did you mean SELVEDGE_TRANSPORTS" in result.stderr
    assert "compare SELVEDGE_INTERFACES with" in result.stdout and "hunter2" not in result.stdout


@pytest.mark.parametrize("command", ["test", "perf", "stress", "info", "run", "inspect"])
def test_help_has_examples(sandbox, tool, command):
    text = sandbox.run(tool, command, "--help").stdout
    assert "--json" in text and f"selvedge {command}" in text.partition("Examples:")[2]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, "rendezvous, copied directly or streamed, as is faster"),
        ({"SELVEDGE_DIRECT_THRESHOLD": "1m"}, "rendezvous, copied directly"),
        ({"SELVEDGE_DIRECT_COPY": "off"}, "rendezvous, streamed"),
    ],
)
def test_info_says_how_long_local_messages_move(sandbox, tool, env, expected):
    info = document(sandbox.run(tool, "info", "--json", env=env))
    if not info["direct_copy"]["available"] and "SELVEDGE_DIRECT_COPY" not in env:
        pytest.skip("the kernel denies direct copy")
    assert by_name(info["transports"])["shm"]["protocols"][-1]["name"] == expected
