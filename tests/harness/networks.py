"""Networks of limited speed between a sandbox and its second host."""

from collections.abc import Sequence

from .sandbox import Sandbox

FLOW_CLASSES = 256


def set_rate(sandbox: Sandbox, interface: str, rate: str) -> None:
    """Hold a link to a rate as tc spells it, in each direction."""
    for host in (sandbox, sandbox.remote):
        host.shell(f"tc qdisc replace dev {interface} root tbf rate {rate} burst 256k latency 20ms")


def several_links(sandbox: Sandbox, rates: Sequence[str]) -> list[str]:
    """Join the hosts by one link for each rate, and return their interfaces."""
    interfaces = [f"eth{number}" for number in range(len(rates))]
    for number, (interface, rate) in enumerate(zip(interfaces, rates, strict=True)):
        if number:
            sandbox.join(sandbox, sandbox.remote, interface, f"10.77.{number}")
        set_rate(sandbox, interface, rate)
    return interfaces


def capped_flows(sandbox: Sandbox, link: str, flow: str) -> None:
    """Hold the one link to a rate, and each flow on it to a lower one, as clouds do."""
    classes = [f"1:{0x100 + number:x}" for number in range(FLOW_CLASSES)]
    rules = [
        f"qdisc add dev eth0 root handle 1: htb default {0x100:x}",
        f"class add dev eth0 parent 1: classid 1:1 htb rate {link} burst 1m cburst 1m quantum 65536",
        *(
            f"class add dev eth0 parent 1:1 classid {name} htb rate 1mbit ceil {flow} cburst 256k quantum 65536"
            for name in classes
        ),
    ]
    (sandbox.folder / "classes").write_text("\n".join(rules) + "\n")
    choices = ", ".join(f"{number} : {name}" for number, name in enumerate(classes))
    chain = "add table inet flows; add chain inet flows out { type filter hook postrouting priority 0; }"
    by_ports = f"meta priority set jhash tcp sport . tcp dport mod {FLOW_CLASSES} map {{ {choices} }}"
    for host in (sandbox, sandbox.remote):
        host.shell("tc -batch classes")
        host.run("nft", f"{chain}; add rule inet flows out {by_ports}")
