"""Faults of a host's network, for the ports that SELVEDGE_PORT_RANGE=PORTS gives."""

import contextlib
import random
import time
from collections.abc import Iterator

from .sandbox import Host

PORTS = "5000-5999"


@contextlib.contextmanager
def _filtered(host: Host, verdict: str, condition: str = "") -> Iterator[None]:
    chain = "add table inet fault; add chain inet fault in { type filter hook input priority 0; }"
    rules = [f"add rule inet fault in tcp {end} {PORTS} {condition} {verdict}" for end in ("sport", "dport")]
    if verdict == "drop":
        rules.append("add rule inet fault in meta l4proto udp drop")
    host.run("nft", "; ".join([chain, *rules]))
    try:
        yield
    finally:
        host.run("nft", "delete table inet fault")


@contextlib.contextmanager
def unplugged(host: Host, interface: str) -> Iterator[None]:
    """Nothing reaches the host through one interface, whatever its port."""
    chain = "add table inet plug; add chain inet plug in { type filter hook input priority 0; }"
    host.run("nft", f"{chain}; add rule inet plug in iifname {interface} drop")
    try:
        yield
    finally:
        host.run("nft", "delete table inet plug")


def outage(host: Host) -> contextlib.AbstractContextManager[None]:
    """Nothing reaches the host."""
    return _filtered(host, "drop")


def resetting(host: Host) -> contextlib.AbstractContextManager[None]:
    """Whoever sends to the host on an open connection gets a reset. The host itself hears nothing of that."""
    return _filtered(host, "reject with tcp reset", "tcp flags & (syn | rst) == 0")


def resets_seen(host: Host) -> int:
    """How many of the host's open connections have been reset."""
    names, values = (line.split() for line in host.run("grep", "^Tcp:", "/proc/net/snmp").stdout.splitlines())
    return int(values[names.index("EstabResets")])


def reset_at_random(hosts: tuple[Host, Host], count: int, seed: int = 1) -> None:
    """Reset connections between two busy hosts, at `count` moments."""
    moments, deadline = random.Random(seed), time.monotonic() + 60 + 2 * count
    while count:
        assert time.monotonic() < deadline, "no connection is left to reset"
        host, other = moments.sample(hosts, k=2)
        time.sleep(moments.uniform(0, 0.1))
        before = resets_seen(other)
        with resetting(host):
            time.sleep(moments.uniform(0, 0.02))
        count -= resets_seen(other) > before
