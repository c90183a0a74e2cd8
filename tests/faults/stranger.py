"""A program that does not speak the protocol. It runs inside a test's sandbox, against that test's actor.

    stranger.py junk SOCKET           connect many times and send random bytes
    stranger.py silence SOCKET COUNT  hold COUNT connections, say nothing, and wait for each to be dropped
    stranger.py relay SOCKET PORT [N] pass one connection on, recording it; change byte N of what the caller says
    stranger.py replay SOCKET         say again what that caller said

SOCKET is a TCP port of this host, or the TYPE@NAME of an abstract Unix socket.
"""

import contextlib
import random
import select
import socket
import sys
from pathlib import Path

HOST = "10.77.0.1"
CALLER, CALLEE = Path("caller.bytes"), Path("callee.bytes")


def connect(target: str) -> socket.socket:
    if target.isdigit():
        return socket.create_connection((HOST, int(target)))
    kind, name = target.split("@", 1)
    connection = socket.socket(socket.AF_UNIX, int(kind))
    connection.connect(f"\0{name}")
    return connection


def say_and_wait(connection: socket.socket, words: bytes) -> None:
    """Returns once the other end has hung up."""
    with connection, contextlib.suppress(OSError):
        if words:
            connection.sendall(words)
            connection.shutdown(socket.SHUT_WR)
        while connection.recv(4096):
            pass


def junk(target: str) -> None:
    noise = random.Random(1)
    for size in [*range(1, 200, 3), 4096, 100_000]:
        say_and_wait(connect(target), noise.randbytes(size))
    for words in (bytes(300), b"\xff" * 300, b"GET / HTTP/1.1\r\n\r\n"):
        say_and_wait(connect(target), words)


def silence(target: str, count: str) -> None:
    connections = [connect(target) for _ in range(int(count))]
    print("holding", flush=True)
    for connection in connections:
        say_and_wait(connection, b"")


def relay(target: str, port: str, changed: str = "-1") -> None:
    with socket.create_server((HOST, int(port))) as listener:
        print("listening", flush=True)
        caller = listener.accept()[0]
    callee = connect(target)
    records = {caller: open(CALLER, "wb", 0), callee: open(CALLEE, "wb", 0)}  # noqa: SIM115
    with contextlib.suppress(OSError):
        while words := bytearray((speaker := select.select(records, [], [])[0][0]).recv(65536)):
            if speaker is caller and 0 <= (place := int(changed) - records[caller].tell()) < len(words):
                words[place] ^= 0x40
            records[speaker].write(words)
            (callee if speaker is caller else caller).sendall(words)


def replay(target: str) -> None:
    say_and_wait(connect(target), CALLER.read_bytes())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
