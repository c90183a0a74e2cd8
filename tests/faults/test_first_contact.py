"""A first send outlasts what goes wrong while its link is being made."""

import time

import pytest

from harness import wait_until

from .cast import MIB, PEER_ERRORS, SILENCE, greet
from .marks import fabric_only, network_only

HOST = "10.77.0.1"
REJECT_ON_ETH0 = f"{SILENCE}; nft add rule inet cut in iifname eth0 meta l4proto tcp reject with tcp reset"
REJECT_ON_ETH0 += "; nft add rule inet cut in accept"


def first_send(sender, receiver):
    """Starts a send, and returns what sees it through."""
    receiving, sending = receiver.start("receive", tag=1), sender.start("sync_send", receiver, tag=1)
    return lambda: (sending.succeed(), receiving.succeed())


@network_only
@pytest.mark.parametrize("side", ["near", "far"])
def test_a_cable_is_out(cast, side):
    host = cast.sandbox if side == "near" else cast.sandbox.remote
    far, near = cast.actor(cast.sandbox.remote), cast.actor()
    host.shell("ip link set eth0 down")
    finish = first_send(near, far)
    time.sleep(1.5)
    host.shell("ip link set eth0 up")
    finish()


@network_only
@fabric_only
@pytest.mark.parametrize("trouble", ["stopped", "down"])
def test_one_interface_refuses_while_the_other_is_slow(cast, trouble):
    remote = cast.sandbox.remote
    cast.sandbox.join(cast.sandbox, remote, "eth1", "10.78.0")
    remote.shell(REJECT_ON_ETH0)
    far, near = cast.actor(remote), cast.actor()
    receiving = far.start("receive", tag=1)
    if trouble == "stopped":
        far.stop()
    else:
        cast.sandbox.shell("ip link set eth1 down")
    sending = near.start("sync_send", far, tag=1)
    time.sleep(2)
    far.resume()
    cast.sandbox.shell("ip link set eth1 up")
    sending.succeed()
    receiving.succeed()


@network_only
@fabric_only
def test_time_that_the_caller_spent_stopped_does_not_count(cast):
    cast.configure(network_timeout="3s")
    far, near = cast.actor(cast.sandbox.remote), cast.actor()
    cast.sandbox.shell("ip route add unreachable 10.77.0.2")
    finish = first_send(near, far)
    near.stop()
    time.sleep(3.5)
    near.resume()
    cast.sandbox.shell("sleep 0.3; ip route delete unreachable 10.77.0.2")
    finish()


@network_only
@fabric_only
def test_a_stopped_peer_at_a_plain_address_is_waited_for_with_one_warning(cast):
    cast.configure(network_timeout="1s", log_level="warn")
    server, client = cast.actor(node=HOST, service=5000), cast.actor(node=HOST)
    server.stop()
    sending = client.start("send", server, tag=1)
    wait_until(lambda: f"no link to {HOST}:5000" in client.process.stderr, "the warning")
    server.resume()
    server.start("receive", tag=1).succeed()
    sending.succeed()
    assert len(client.process.stderr.splitlines()) == 1


@fabric_only
@pytest.mark.parametrize("poor", ["sender", "receiver"])
@pytest.mark.parametrize("spare", [0, 1])
def test_descriptors_run_out_for_a_while(cast, poor, spare):
    sender, receiver = cast.actor(), cast.actor()
    starved = sender if poor == "sender" else receiver
    starved.ask("hoard", spare=spare)
    finish = first_send(sender, receiver)
    time.sleep(0.3)
    starved.ask("unhoard")
    finish()


@network_only
def test_a_peer_that_died_unmet_is_lost_long_before_the_time_out(cast, within):
    cast.configure(network_timeout="60min")
    cast.sandbox.join(cast.sandbox.remote, cast.sandbox.add_host(), "eth1", "10.1.0")
    far, near = cast.actor(cast.sandbox.remote), cast.actor()
    far.kill()
    with within(2):
        near.watch(far).lose_peer()


@network_only
@fabric_only
def test_the_host_of_a_long_stopped_peer_falls_silent(cast):
    """By then our kernel's next two probes of the shut window are 6 s and 19 s away."""
    cast.configure(network_timeout="2s")
    far, near = cast.actor(cast.sandbox.remote), cast.actor()
    key = far.register(32 * MIB)["key"]
    greet(near, far)
    far.stop()
    writing = near.start("write", far, key=key, size=32 * MIB)
    time.sleep(7.5)
    assert not writing.report().done
    for host in (cast.sandbox, cast.sandbox.remote):
        host.shell(SILENCE)
    wait_until(lambda: writing.report().done, "the failure", 12)
    assert writing.finish().error in PEER_ERRORS[cast.face]
