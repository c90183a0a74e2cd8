"""What the tool's tests share."""

import json
from pathlib import Path
from typing import Any

from harness import Process, Result, Sandbox, wait_until

RING = Path(__file__).with_name("ring.c")
PATIENT = ["--timeout", "60s"]


def document(result: Result) -> Any:
    """The last JSON document that a command printed."""
    return json.loads(result.stdout.splitlines()[-1])


def await_remark(process: Process, text: str) -> None:
    wait_until(lambda: text in process.stderr or not process.running, f"the remark {text!r}")
    assert text in process.stderr


def descendants(pid: int) -> list[int]:
    """Every process below one, by the ids that the test sees."""
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [below for child in children for below in descendants(child)]


def has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


# The harness would put our libraries on the search path, which must be the tool's work.
BARE = {"LD_LIBRARY_PATH": ""}


def login(sandbox: Sandbox) -> Path:
    """A stand-in for ssh to the sandbox's other host. Like ssh, it passes no variable on."""
    agent = sandbox.folder / "ssh"
    enter = f"nsenter --target={sandbox.remote.holder.inner_pid} --net --uts"
    skip_host = 'while [ "${1#-}" != "$1" ]; do shift; done; shift'
    bare = 'env -i PATH="$PATH" HOME="$HOME" TMPDIR=$TMPDIR'
    agent.write_text(f'#!/bin/sh\n{skip_host}\nexec {enter} {bare} sh -c "$*"\n')
    agent.chmod(0o755)
    sandbox.remote.shell("hostname remote")
    return agent
