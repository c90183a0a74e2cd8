"""Long transfers use every link between two hosts, and go on when one fails. These count bytes, and time nothing."""

import json
import random
import time

import pytest

from harness import staged, wait_until
from harness.networks import capped_flows, set_rate, several_links

from .cast import ENDLESS, KIB, MANY, MIB, PEER_ERRORS, deliver, greet
from .marks import fabric_only
from .test_waiting import await_rest

pytestmark = pytest.mark.parametrize("transport", ["tcp"])

RATE = "200mbit"
# More than a handshake and the probes of an idle socket.
A_SHARE = 2 * MIB


@pytest.fixture
def hosts(sandbox):
    return sandbox, sandbox.remote


@pytest.fixture
def links(sandbox):
    return several_links(sandbox, [RATE] * 4)


def sent(host):
    """The bytes that each interface has sent, as the kernel counts them."""
    return {link["ifname"]: link["stats64"]["tx"]["bytes"] for link in json.loads(host.shell("ip -s -j link"))}


def connections(host):
    return len(host.shell("ss -Htn state established").splitlines())


def carry_a_share(host, interfaces, jobs):
    before = sent(host)

    def have_carried():
        assert not any(job.report().error for job in jobs)
        now = sent(host)
        return all(now[name] - before[name] > A_SHARE for name in interfaces)

    wait_until(have_carried, f"traffic on {interfaces}")


def start_bulk(sender, receiver, verb="send"):
    """Checked bytes go from `sender` to `receiver` without end."""
    words = {"size": MIB, "count": MANY, "window": 8}
    if verb == "send":
        return [receiver.start("receive", None, tag=78, **words), sender.start("send", receiver, tag=78, **words)]
    if verb == "read":
        return [receiver.start("read", sender, key=sender.register(MIB)["key"], **words)]
    return [sender.start("write", receiver, key=receiver.register(MIB)["key"], **words)]


def go_on(jobs):
    for job in jobs:
        assert not job.reach(ok=job.report().ok + 20).error


@pytest.mark.parametrize("verb", ["send", "write", "read"])
def test_bulk_uses_every_link(cast, hosts, links, verb):
    jobs = start_bulk(*map(cast.actor, hosts), verb)
    carry_a_share(hosts[0], links, jobs)
    go_on(jobs)


def test_short_messages_and_idle_peers_keep_one_socket(cast, hosts, links):
    first, second = map(cast.actor, hosts)
    deliver(first, second, count=200, size=KIB)
    wait_until(lambda: connections(hosts[0]) == 1, "one socket")
    assert sum(sent(hosts[0])[name] > 20 * KIB for name in links) == 1
    deliver(first, second, count=40, size=MIB, window=8)
    assert sum(sent(hosts[0])[name] > 20 * KIB for name in links) > 1
    wait_until(lambda: connections(hosts[0]) == 1, "one socket again")
    greet(first, second)


FAULTS = {
    "down": ("ip link set {} down", "ip link set {} up"),
    "silent": (
        "nft 'add table netdev cut; add chain netdev cut in {{ type filter hook ingress device {} priority 0; "
        "policy drop; }}'",
        "nft delete table netdev cut",
    ),
}


@fabric_only
@pytest.mark.parametrize("fault", FAULTS)
def test_each_link_in_turn_is_cut_and_used_again(cast, hosts, links, fault):
    cut, mend = FAULTS[fault]
    jobs = start_bulk(*map(cast.actor, hosts))
    for name in links:
        carry_a_share(hosts[0], links, jobs)
        hosts[1].shell(cut.format(name))
        go_on(jobs)
        time.sleep(1.2)
        go_on(jobs)
        hosts[1].shell(mend.format(name))
    carry_a_share(hosts[0], links, jobs)


@fabric_only
def test_a_link_that_slows_holds_nothing_up(cast, hosts, links):
    jobs = start_bulk(*map(cast.actor, hosts))
    for name in links[:2]:
        carry_a_share(hosts[0], links, jobs)
        # Its share of what go_on waits for would take minutes.
        set_rate(cast.sandbox, name, "100kbit")
        go_on(jobs)
        set_rate(cast.sandbox, name, RATE)
    carry_a_share(hosts[0], links, jobs)


@fabric_only
def test_a_network_that_states_a_low_speed_is_left_alone(cast, hosts, links):
    cast.sandbox.shell("mount -t tmpfs none /sys/class/net")
    for name, speed in zip(links, [1000, 25000, 10000, 25000], strict=True):
        cast.sandbox.shell(f"mkdir /sys/class/net/{name}; echo {speed} >/sys/class/net/{name}/speed")
    carry_a_share(hosts[0], links[1:], start_bulk(*map(cast.actor, hosts)))
    assert sent(hosts[0])[links[0]] < 20 * KIB


@fabric_only
@pytest.mark.parametrize(
    "setting, used",
    [
        ({"interfaces": "^eth0,^10.77.2.0/24"}, ["eth1", "eth3"]),
        ({"interfaces": "10.77.2.0/23"}, ["eth2", "eth3"]),
        ({"rails": 1}, ["eth0"]),
    ],
)
def test_settings_choose_the_links(cast, hosts, links, setting, used):
    cast.configure(**setting)
    jobs = start_bulk(*map(cast.actor, hosts))
    carry_a_share(hosts[0], used, jobs)
    go_on(jobs)
    assert [name for name in links if sent(hosts[0])[name] > 20 * KIB] == used


@fabric_only
def test_capped_flows_get_more_sockets(cast, hosts):
    capped_flows(cast.sandbox, link="320mbit", flow="40mbit")
    jobs = start_bulk(*map(cast.actor, hosts))
    wait_until(lambda: connections(hosts[0]) >= 8, "eight sockets")
    go_on(jobs)


@fabric_only
def test_a_link_that_one_socket_fills_keeps_one(cast, hosts):
    several_links(cast.sandbox, [RATE])
    jobs = start_bulk(*map(cast.actor, hosts))
    wait_until(lambda: connections(hosts[0]) > 1, "a trial of more sockets")
    # A trial of fewer sockets lasts for some milliseconds, so one look proves nothing.
    wait_until(lambda: all(connections(hosts[0]) == 1 and not time.sleep(0.05) for _ in range(10)), "one socket")
    go_on(jobs)


def test_one_host_gets_no_further_sockets(cast, links):
    deliver(cast.actor(), cast.actor(), size=4 * MIB, count=100, window=8)
    wait_until(lambda: connections(cast.sandbox) == 2, "two ends of one connection")
    assert len(cast.sandbox.shell("ss -Htn state time-wait").splitlines()) <= 1


def test_a_region_is_closed_while_a_stopped_reader_has_its_bytes_on_loan(cast, hosts, links):
    """The target seals the memory as soon as closing returns, and the reader checks what it gets."""
    target, reader = map(cast.actor, hosts)
    region = target.register(16 * MIB)
    reading = reader.start("read", target, size=16 * MIB, key=region["key"], count=ENDLESS, window=3)
    reading.reach(ok=1)
    reader.stop()
    target.ask("unregister", region=region["region"])
    reader.resume()
    assert reading.finish().error not in {0, *PEER_ERRORS[cast.face]}
    greet(reader, target)


@fabric_only
def test_inspect_shows_each_rail(cast, hosts, links):
    sender, receiver = map(cast.actor, hosts)
    jobs = start_bulk(sender, receiver)
    carry_a_share(hosts[0], links, jobs)

    def rails():
        shown = hosts[0].run(staged("tool"), "inspect", sender.process.inner_pid, "--json").stdout
        (peer,) = json.loads(shown)["workers"][0]["peers"]
        return {rail["interface"]: rail for rail in peer["rails"]}

    wait_until(lambda: all(rail["bytes_per_second"] for rail in rails().values()), "a rate for each rail")
    hosts[1].shell(f"ip link set {links[2]} down")
    wait_until(lambda: rails()[links[2]]["losses"], "a loss")
    assert sorted(rails()) == links
    assert all(rail["bytes_sent"] > MIB for rail in rails().values())
    assert "losses" in hosts[0].run(staged("tool"), "inspect", sender.process.inner_pid).stdout


@fabric_only
def test_a_sender_rests_while_a_stopped_peer_holds_its_stripes_up(cast, hosts, links):
    cast.configure(rendezvous_threshold="inf")
    sender, receiver = cast.actor(hosts[0], sleeps=True), cast.actor(hosts[1])
    greet(sender, receiver)
    receiving = receiver.start("receive", size=MIB, count=24)
    sending = sender.start("send", receiver, size=MIB, count=24)
    receiving.reach(ok=2)
    receiver.stop()
    sending.sleep("descriptor")
    await_rest(sender)
    receiver.resume()
    assert sender.answer()["ok"] == 24


@fabric_only
def test_stress_passes_while_links_are_cut_at_random(cast, hosts, links, soak):
    tool, chance = staged("tool"), random.Random(1)
    for name in links:
        set_rate(cast.sandbox, name, "1gbit")
    server = hosts[1].spawn(tool, "stress", "--listen")
    options = ["--no-kills", "--stall", "60s", "--duration", "10min" if soak else "3s"]
    client = hosts[0].spawn(tool, "stress", "--connect", hosts[1].address, *options)
    client.expect("requests/s")
    while client.running:
        name, host, (cut, mend) = chance.choice(links), chance.choice(hosts), chance.choice(list(FAULTS.values()))
        host.shell(cut.format(name))
        time.sleep(chance.uniform(0, 4 if soak else 1.5))
        host.shell(mend.format(name))
        time.sleep(chance.uniform(0, 3 if soak else 0.5))
    assert "\npassed: " in client.wait().stdout
    server.wait()
