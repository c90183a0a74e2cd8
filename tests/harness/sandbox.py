"""Private PID, mount and network namespaces, with one or more hosts in them."""

import os
import signal
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Self

from .paths import PREFIX, SANITIZER
from .process import PATIENCE, Process, Result

Word = str | int | Path
Environment = Mapping[str, Word]

PRIVILEGED = os.geteuid() == 0
# Holds namespaces open until its input closes, as it also does if the test runner is killed.
HOLD = "ip link set lo up && echo ready && cat; true"
# For a child that calls `exit`: it has the memory of its parent's other threads, and nothing that points to it.
FORKS = {"LSAN_OPTIONS": "detect_leaks=0"}
FOREIGN_SETTINGS = ("SELVEDGE_", "FI_", "UCX_", "OMPI_", "MPIR_", "LD_")


def merged(first: Environment, second: Environment) -> dict[str, Word]:
    """The variables of both. The second wins, but the libraries of both are preloaded."""
    preloaded = " ".join(str(env["LD_PRELOAD"]) for env in (first, second) if "LD_PRELOAD" in env)
    return {**first, **second, **({"LD_PRELOAD": preloaded} if preloaded else {})}


class Unavailable(Exception):
    """This machine does not let us make namespaces."""


class Host:
    """One network namespace. Its programs run in the sandbox's folder, on the staged libraries."""

    def __init__(self, sandbox: "Sandbox", holder: Process) -> None:
        holder.expect("^ready$")
        self._sandbox = sandbox
        self.holder = holder
        self.address = ""  # on eth0, once it has one
        user = [] if PRIVILEGED else ["--user", "--preserve-credentials"]
        # Without --root, entering would leave a chroot, such as the RDMA guest's.
        self._enter = ["nsenter", f"--target={holder.pid}", *user, "--root", "--pid", "--mount", "--net", "--uts"]

    def spawn(self, *command: Word, env: Environment | None = None) -> Process:
        folder = self._sandbox.folder
        settings = {"LD_LIBRARY_PATH": PREFIX / "lib", "TMPDIR": "/dev/shm", **(env or {})}
        assignments = [f"{name}={value}" for name, value in settings.items()]
        return self._sandbox.start([*self._enter, "env", f"--chdir={folder}"], [*assignments, *map(str, command)])

    def run(
        self, *command: Word, env: Environment | None = None, timeout: float = PATIENCE, check: bool = True
    ) -> Result:
        return self.spawn(*command, env=env).wait(timeout, check)

    def shell(self, script: str) -> str:
        """Run set-up commands such as ip, tc, nft or mount, and return their output."""
        return self.run("sh", "-ec", script).stdout

    def configure(self, interface: str, address: str) -> None:
        self.shell(f"ip address add {address}/24 dev {interface}; ip link set {interface} up")
        self.address = self.address or address


class Sandbox(Host):
    """The first host, with lo and eth0 (10.77.0.1). Closing it kills every program on every host."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: list[Process] = []
        user = [] if PRIVILEGED else ["--map-root-user"]
        unshare = ["unshare", *user, "--pid", "--mount-proc", "--net", "--uts", "--kill-child"]
        prepare = "mount -t tmpfs shm /dev/shm && hostname localhost && ip link add eth0 type veth peer name wire"
        try:
            super().__init__(self, self.start(unshare, ["sh", "-c", f"{prepare} && ip link set wire up && {HOLD}"]))
        except AssertionError as failure:
            if PRIVILEGED:
                raise
            raise Unavailable(f"cannot make user namespaces here: {failure}") from None
        self.configure("eth0", "10.77.0.1")

    @cached_property
    def remote(self) -> Host:
        """A second host (10.77.0.2), at the other end of eth0."""
        host = self.add_host()
        self.shell(f"ip link set wire netns {host.holder.inner_pid}")
        host.shell("ip link set wire name eth0")
        host.configure("eth0", "10.77.0.2")
        return host

    def add_host(self) -> Host:
        """A host with nothing but lo."""
        return Host(self, self.spawn("unshare", "--net", "--uts", "sh", "-c", HOLD))

    def join(self, first: Host, second: Host, interface: str, network: str) -> None:
        """Link two hosts. With `network` "10.78.0", their ends of `interface` are 10.78.0.1 and 10.78.0.2."""
        first.shell(f"ip link add {interface} type veth peer name {interface} netns {second.holder.inner_pid}")
        first.configure(interface, f"{network}.1")
        second.configure(interface, f"{network}.2")

    def start(self, wrapper: list[str], command: list[str]) -> Process:
        env = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_SETTINGS)}
        env["PATH"] += ":/usr/sbin:/sbin"
        logs = self.folder / "logs"
        logs.mkdir(exist_ok=True)
        if SANITIZER:
            options = f"{SANITIZER[0].upper()}SAN_OPTIONS"
            env[options] = f"{env.get(options, '')} log_path={logs}/sanitizer"
        process = Process(wrapper, command, env, logs / str(len(list(logs.glob("*.out")))))
        self._processes.append(process)
        return process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.holder.running:
            os.kill(self.holder.pid, signal.SIGKILL)
        for process in reversed(self._processes):
            process.reap()
        # Also those of programs whose failure a test expects.
        reports = [file.read_text(errors="replace") for file in self.folder.glob("logs/sanitizer.*")]
        findings = [report for report in reports if "SUMMARY: " in report]
        assert not findings, "\n".join(findings)
