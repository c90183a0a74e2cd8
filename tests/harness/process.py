"""A program running in a sandbox. Every wait has a limit."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

PATIENCE = 60.0  # seconds; only a hang should reach it
T = TypeVar("T")


def wait_until(condition: Callable[[], T | None], what: str = "the condition", timeout: float = PATIENCE) -> T:
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    nap = 0.0002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(nap)
        nap = min(1.5 * nap, 0.02)
    return value


@dataclass(frozen=True)
class Result:
    returncode: int  # negative for a signal
    stdout: str
    stderr: str


class Process:
    """`command`, started by `wrapper`, which forks it into a PID namespace and ends as it does."""

    def __init__(self, wrapper: Sequence[str], command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        self._title = " ".join(command)
        self._out, self._err = log.with_suffix(".out"), log.with_suffix(".err")
        self._expected = 0
        with open(self._out, "a") as out, open(self._err, "a") as err:
            self._wrapper = subprocess.Popen(
                [*wrapper, *command], stdin=subprocess.PIPE, stdout=out, stderr=err, env=env, bufsize=0
            )

    @property
    def stdout(self) -> str:
        return self._out.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self._err.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._wrapper.poll() is None

    @property
    def pid(self) -> int:
        """Its id as the test sees it."""
        return wait_until(self._child, f"{self._title} to start")

    @property
    def inner_pid(self) -> int:
        """Its id as other programs in the sandbox see it."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"^NSpid:.*\s(\d+)$", status, re.M)[0])

    def send(self, line: str) -> None:
        """Write one line to its standard input."""
        assert self._wrapper.stdin
        self._wrapper.stdin.write(f"{line}\n".encode())

    def close_input(self) -> None:
        assert self._wrapper.stdin
        self._wrapper.stdin.close()

    def expect(self, pattern: str, timeout: float = PATIENCE) -> re.Match[str]:
        """Wait for `pattern` in whole lines of standard output, after the previous match."""
        wanted = re.compile(pattern, re.M)

        def look() -> re.Match[str] | None:
            ended, text = not self.running, self.stdout
            match = wanted.search(text, self._expected, len(text) if ended else text.rfind("\n") + 1)
            if ended and not match:
                raise self._failure(f"ended with {self._wrapper.returncode} before printing {pattern!r}")
            return match

        try:
            match = wait_until(look, timeout=timeout)
        except TimeoutError:
            raise self._failure(f"did not print {pattern!r} in {timeout:g} s") from None
        self._expected = match.end()
        return match

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)
        if number == signal.SIGSTOP:  # the wrapper stops with its child, and must have before it can be continued
            wait_until(lambda: _status(self._wrapper.pid)[0] == "T", f"{self._title} to stop")
        elif number in (signal.SIGCONT, signal.SIGKILL):
            self._wrapper.send_signal(signal.SIGCONT)

    def wait(self, timeout: float = PATIENCE, check: bool = True) -> Result:
        """Close its input and wait for its end, which with `check` must be a success."""
        self.close_input()
        try:
            code = self._wrapper.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self._failure(f"is still running after {timeout:g} s") from None
        if check and code:
            raise self._failure(f"ended with {code}")
        return Result(code, self.stdout, self.stderr)

    def reap(self) -> None:
        """Collect the wrapper, once the namespace has been told to end."""
        self.close_input()
        self._wrapper.send_signal(signal.SIGCONT)
        try:
            self._wrapper.wait(PATIENCE)
        finally:
            self._wrapper.kill()

    def _child(self) -> int | None:
        if not self.running:
            raise self._failure(f"has ended with {self._wrapper.returncode}")
        for entry in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if int(_status(int(entry))[1]) == self._wrapper.pid:
                    return int(entry)
        return None

    def _failure(self, what: str) -> AssertionError:
        return AssertionError(
            f"{self._title}\n{what}\n--- stdout\n{self.stdout[-6000:]}\n--- stderr\n{self.stderr[-6000:]}"
        )


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
