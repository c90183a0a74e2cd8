"""One end of a UCXX connection: `ucxx_echo.py` listens, and `ucxx_echo.py HOST` connects.

The server sends each message back reversed, by tags, as an active message and as several frames, as Dask does.
"""

import asyncio
import sys
from typing import Any

import numpy
import ucxx

PORT = 13337
SIZES = [1, 3000, 200_000, 3 << 20]


async def echo(ep: Any) -> None:
    for size in SIZES:
        message = numpy.empty(size, numpy.uint8)
        await ep.recv(message)
        await ep.send(message[::-1].copy())
        await ep.am_send((await ep.am_recv())[::-1].copy())
    await ep.send_multi([frame[::-1].copy() for frame in await ep.recv_multi()])
    await ep.recv(numpy.empty(1, numpy.uint8))
    await ep.close()


async def serve() -> None:
    accepted: asyncio.Queue[Any] = asyncio.Queue()
    listener = ucxx.create_listener(accepted.put, PORT)
    print("listening", flush=True)
    await echo(await accepted.get())
    listener.close()


async def ask(host: str) -> None:
    ep = await ucxx.create_endpoint(host, PORT)
    messages = [numpy.random.default_rng(size).integers(0, 256, size, numpy.uint8) for size in SIZES]
    for message in messages:
        reply = numpy.empty_like(message)
        await ep.send(message)
        await ep.recv(reply)
        assert (reply == message[::-1]).all()
        await ep.am_send(message)
        assert (await ep.am_recv() == message[::-1]).all()
    await ep.send_multi(messages)
    for reply, message in zip(await ep.recv_multi(), messages, strict=True):
        assert (reply == message[::-1]).all()
    await ep.send(messages[0])
    await ep.close()


assert ucxx.get_config()["TLS"] == "all"
asyncio.run(ask(sys.argv[1]) if sys.argv[1:] else serve())
ucxx.reset()
print("the messages are right")
