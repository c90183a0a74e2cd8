"""Peers find an interface that connects, whatever else their hosts have."""

import pytest

from .cast import SILENCE, exercise, greet
from .marks import fabric_only, network_only

pytestmark = network_only

BRIDGE = "ip link add docker0 type bridge; ip link add c0 master docker0 type veth peer name c1"
BRIDGE += "; ip address add 172.17.0.1/16 dev docker0; for i in c0 c1 docker0; do ip link set $i up; done"


@pytest.fixture
def hosts(sandbox):
    return sandbox, sandbox.remote


@pytest.mark.parametrize("working", ["eth0", "eth1", "eth2"])
def test_only_one_of_several_interfaces_answers(cast, hosts, working):
    cast.sandbox.join(*hosts, "eth1", "10.78.0")
    cast.sandbox.join(*hosts, "eth2", "10.79.0")
    hosts[1].shell(f"{SILENCE}; nft add rule inet cut in iifname {working} accept")
    greet(*map(cast.actor, hosts))
    greet(*map(cast.actor, hosts[::-1]))


def test_interfaces_that_are_down_or_lead_nowhere(cast, hosts):
    cast.sandbox.join(*hosts, "eth1", "10.78.0")
    hosts[1].shell("ip link set eth0 down")
    cast.sandbox.join(hosts[1], cast.sandbox.add_host(), "eth2", "10.1.0")
    greet(*map(cast.actor, hosts))


def test_a_bridge_has_the_same_address_on_both_hosts(cast, hosts):
    """With one port for both, each side that dials the bridge's address reaches itself."""
    cast.configure(port_range="5000-5000")
    for host in hosts:
        host.shell(BRIDGE)
    exercise(*map(cast.actor, hosts))


def test_hosts_with_no_route_between_them_get_an_error(cast):
    cast.configure(network_timeout="1s")
    island = cast.sandbox.add_host()
    cast.sandbox.join(island, cast.sandbox.add_host(), "eth1", "10.78.0")
    cast.actor().watch(cast.actor(island)).lose_peer()


@pytest.fixture
def ipv6_hosts(hosts):
    for number, host in enumerate(hosts, 1):
        host.shell(f"ip -4 address flush dev eth0; ip address add fd77::{number}/64 dev eth0 nodad")
    return hosts


def test_ipv6_alone(cast, ipv6_hosts):
    exercise(*map(cast.actor, ipv6_hosts))


@fabric_only
def test_plain_ipv6_addresses(cast, ipv6_hosts):
    greet(*(cast.actor(host, node=f"fd77::{number}") for number, host in enumerate(ipv6_hosts, 1)))


def test_link_local_addresses_alone(cast, hosts):
    """The first of the caller's links is the wrong one."""
    cast.sandbox.join(*hosts, "eth1", "10.78.0")
    for number, host in enumerate(hosts, 1):
        host.shell("ip address flush dev eth0; ip address flush dev eth1")
        host.shell(f"ip address add fe80::{number}/64 dev eth1 nodad")
    hosts[0].shell("ip address add fe80::99/64 dev eth0 nodad")
    exercise(*map(cast.actor, hosts))


@pytest.mark.parametrize("kind", ["veth", "bridge", "alone"])
def test_more_dead_ends_than_an_address_holds_come_first(cast, hosts, kind):
    island = cast.sandbox.add_host()
    nowhere = island.holder.inner_pid
    for number, host in enumerate(hosts, 1):
        device = {"veth": "veth", "bridge": "bridge", "alone": f"veth peer name far{number}$i netns {nowhere}"}[kind]
        prefix = 32 if kind == "alone" else 24
        host.shell(
            f"ip address flush dev eth0; for i in $(seq 12); do ip link add x$i type {device};"
            f"ip address add 10.{number}.$i.1/{prefix} dev x$i; done;"
            "ip link set group default up"
        )
    island.shell("ip link set group default up")
    cast.sandbox.join(*hosts, "eth1", "10.78.0")
    greet(*map(cast.actor, hosts))


def test_local_peers_meet_although_a_firewall_closes_every_interface(cast):
    cast.sandbox.shell(f"{SILENCE}; nft add rule inet cut in ip daddr 127.0.0.1 accept")
    greet(cast.actor(), cast.actor())
