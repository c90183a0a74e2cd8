"""Starts actors (see actor/actor.h) and directs them."""

import errno
import functools
import json
import operator
import os
import re
import signal
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Host, Process, Sandbox, compile_on_face, wait_until
from harness.process import PATIENCE
from harness.sandbox import Environment, Word

HERE = Path(__file__).parent
KIB, MIB = 1 << 10, 1 << 20
ENDLESS = 0  # as a count: until an operation fails
MANY = 10**12  # as a count: until the job is cancelled
UNHEARD_TAG = 1 << 40
SILENCE = "nft add table inet cut; nft add chain inet cut in '{ type filter hook input priority 0; policy drop; }'"

# The settings that put traffic on each path. Every test runs on all of them.
TRANSPORTS: dict[str, Environment] = {
    "shm": {"SELVEDGE_TRANSPORTS": "shm"},
    "tcp": {"SELVEDGE_TRANSPORTS": "tcp"},
}
# What each interface may call the loss of a peer.
PEER_ERRORS = {
    "fabric": {errno.ECONNRESET, errno.ENOTCONN, errno.EHOSTUNREACH, errno.ETIMEDOUT},
    "ucp": {6, 25, 80},  # unreachable, connection reset, endpoint timeout
}


@functools.cache
def actor_program(face: str) -> Path:
    return compile_on_face(face, HERE / "actor/main.c", *sorted(set(HERE.glob("actor/*.c")) - {HERE / "actor/main.c"}))


def plain_address(ip: str, port: int) -> str:
    """A `sockaddr_in`, as actors spell addresses."""
    return (struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(ip))).hex()


@dataclass(frozen=True)
class Report:
    """Where a job stands. `refused` calls returned an error; `failed` ones were accepted, and ended with one."""

    done: bool
    posted: int
    ok: int
    failed: int
    cancelled: int
    refused: int
    busy: int
    error: int  # the first
    source: int  # of the last receive that failed


class Job:
    def __init__(self, actor: "Actor", number: int) -> None:
        self._actor, self._number = actor, number

    def report(self) -> Report:
        return Report(**self._actor.ask("await", job=self._number))

    def reach(self, **counts: int) -> Report:
        """Wait until `ok`, `posted` or `busy` is as high as given."""
        report = self._await(**counts)
        assert any(getattr(report, name) >= count for name, count in counts.items()), f"no {counts} in {report}"
        return report

    def finish(self) -> Report:
        """Wait for every outcome, then check that the buffers were left alone, and free them."""
        report = self._await()
        assert report.done, f"the job hangs at {report}\n{self._actor.process.stderr}"
        self._actor.ask("drop", job=self._number)
        return report

    def succeed(self) -> Report:
        report = self.finish()
        assert report.ok == report.posted, report
        return report

    def lose_peer(self) -> Report:
        """Wait for the end, and expect that some operations failed for want of their peer."""
        report = self.finish()
        assert report.error in PEER_ERRORS[self._actor.face] and not report.cancelled, report
        return report

    def sleep(self, way: str) -> None:
        """Have the actor wait for the end asleep, with no time limit. Its next answer is the report."""
        self._actor.tell("await", job=self._number, ms=MANY, sleep=way)

    def cancel(self) -> Report:
        self._actor.ask("cancel", job=self._number)
        return self.finish()

    def _await(self, **words: Word) -> Report:
        return Report(**self._actor.ask("await", job=self._number, ms=int(800 * self._actor.patience), **words))


class Actor:
    def __init__(self, process: Process, face: str, patience: float) -> None:
        self.process, self.face, self.patience = process, face, patience
        self.address = ""
        self._peers: dict[str, int] = {}

    def tell(self, command: str, **words: Word) -> None:
        """Give a command whose answer, if any, is read later."""
        spelled = (f"{name}={int(value) if isinstance(value, bool) else value}" for name, value in words.items())
        self.process.send(" ".join([command, *spelled]))

    def answer(self) -> dict[str, Any]:
        return dict(json.loads(self.process.expect(r"^\{.*\}$", self.patience)[0]))

    def ask(self, command: str, **words: Word) -> dict[str, Any]:
        self.tell(command, **words)
        return self.answer()

    def open(self, **options: Word) -> None:
        answer = self.ask("open", **options)
        assert not answer["error"], f"cannot open an endpoint: {answer}\n{self.process.stderr}"
        self.address, self._peers = answer["address"], {}

    def peer(self, other: "Actor | str") -> int:
        """The actor's name for another, or for an address, which it inserts on first use."""
        address = other if isinstance(other, str) else other.address
        if address not in self._peers:
            answer = self.ask("insert", address=address)
            assert not answer["error"], answer
            self._peers[address] = answer["peer"]
        return self._peers[address]

    def remove(self, other: "Actor") -> None:
        self.ask("remove", peer=self._peers.pop(other.address))

    def start(self, verb: str, to: "Actor | str | None" = None, **words: Word) -> Job:
        if to:
            words["peer"] = self.peer(to)
        self.tell("start", verb=verb, **words)
        return self.started()

    def started(self) -> Job:
        """The job that it was told to start."""
        return Job(self, self.answer()["job"])

    def watch(self, other: "Actor | str") -> Job:
        """A job that ends only when the other is lost."""
        return self.start("sync_send", other, tag=UNHEARD_TAG)

    def register(self, size: int, **rights: bool) -> dict[str, Any]:
        return self.ask("register", size=size, **rights)

    def stop(self) -> None:
        self.process.signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.process.signal(signal.SIGCONT)

    def kill(self) -> None:
        self.process.signal(signal.SIGKILL)
        assert self.process.wait(check=False).returncode == -signal.SIGKILL, self.process.stderr

    def leave(self, way: str) -> None:
        """Start to leave by "kill", "exit" or "close". `process.wait` sees the last two out."""
        if way == "kill":
            self.kill()
        else:
            self.tell(way)

    @functools.cached_property
    def proc(self) -> Path:
        return Path(f"/proc/{self.process.pid}")

    def status_field(self, name: str) -> str:
        return str(re.findall(rf"^{name}:\s*(\S+)", (self.proc / "status").read_text(), re.M)[0])

    def resident(self) -> int:
        return int(self.status_field("VmRSS")) * KIB

    def holdings(self) -> tuple[int, int]:
        """How many descriptors and shared mappings it has. A card's provider keeps its doorbell pages."""
        return len(os.listdir(self.proc / "fd")), (self.proc / "maps").read_text().replace("memfd:soft-card", "").count(
            "memfd:"
        )

    def return_to(self, holdings: tuple[int, int]) -> None:
        """Wait until it has no more of either than that."""
        wait_until(lambda: all(map(operator.le, self.holdings(), holdings)), f"a return to {holdings}", self.patience)

    def cpu_ns(self) -> int:
        """Processor time so far, but for the thread that stands in for an RDMA card."""
        threads = [task for task in self.proc.glob("task/*") if (task / "comm").read_text() != "soft-card\n"]
        return sum(int((task / "schedstat").read_text().split()[0]) for task in threads)


class Cast:
    """Actors on one interface and one path."""

    def __init__(self, sandbox: Sandbox, face: str, transport: str, patience: float = PATIENCE) -> None:
        self.sandbox, self.face, self.transport, self.patience = sandbox, face, transport, patience
        self.program = actor_program(face)
        # A slow machine must not cut a goodbye short.
        self.env: dict[str, Word] = {**TRANSPORTS[transport], "SELVEDGE_CLOSE_TIMEOUT": f"{patience:g}s"}

    def configure(self, **settings: Word) -> None:
        """Set SELVEDGE_* variables for the actors that start from now on."""
        self.env |= {f"SELVEDGE_{name.upper()}": value for name, value in settings.items()}

    def spawn(self, host: Host | None = None, under: Sequence[Word] = ()) -> Actor:
        """An actor with no endpoint yet."""
        return Actor((host or self.sandbox).spawn(*under, self.program, env=self.env), self.face, self.patience)

    def actor(self, host: Host | None = None, under: Sequence[Word] = (), **options: Word) -> Actor:
        actor = self.spawn(host, under)
        actor.open(**options)
        return actor


def deliver(sender: Actor, receiver: Actor, **words: Word) -> None:
    """Send messages, and see each arrive whole and in order."""
    words = {"tag": 77, **words}
    receiving = receiver.start("receive", None, **words)
    sender.start("send", receiver, **words).succeed()
    receiving.succeed()


def greet(first: Actor, second: Actor) -> None:
    deliver(first, second)
    deliver(second, first)


def exercise(first: Actor, second: Actor, count: int = 40) -> None:
    """Messages of all sizes, writes, reads and atomics, in both directions at once."""
    mixed: dict[str, Word] = {"size": MIB, "mixed": True, "count": count, "window": 4, "tag": 78}
    jobs, written = [], []
    for one, other in [(first, second), (second, first)]:
        source, target, word = other.register(MIB), other.register(MIB), other.register(8)
        jobs += [other.start("receive", None, **mixed), one.start("send", other, **mixed)]
        jobs += [one.start("read", other, key=source["key"], **mixed)]
        jobs += [one.start("write", other, key=target["key"], size=MIB, tag=79)]
        jobs += [one.start("fetch_add", other, key=word["key"], count=count, window=4)]
        written.append((other, target["region"]))
    for job in jobs:
        job.succeed()
    for actor, region in written:
        assert actor.ask("check", region=region, tag=79)["holds"]
