"""Echoes messages through UCXX: `ucxx_echo.py MODE` serves, `ucxx_echo.py MODE PORT` checks."""

import asyncio
import sys

import numpy as np
import ucxx
from ucxx._lib.arr import Array

LENGTHS = [1, 100, 8193, 65539, 4 * 2**20 + 5]


async def send(endpoint, mode, data):
    if mode == "tag":
        await endpoint.send(data)
    elif mode == "am":
        await endpoint.am_send(data)
    else:
        # Only the synchronous layer offers streams.
        await endpoint._ep.stream_send(Array(data)).wait()


async def receive(endpoint, mode, length):
    if mode == "am":
        return await endpoint.am_recv()
    data = np.zeros(length, np.uint8)
    if mode == "tag":
        await endpoint.recv(data)
    else:
        await endpoint._ep.stream_recv(Array(data)).wait()
    return data


async def serve(mode):
    accepted, closed = asyncio.Queue(), asyncio.Event()
    loop = asyncio.get_running_loop()
    listener = ucxx.create_listener(accepted.put_nowait, connect_timeout=60)
    print("port", listener.port, flush=True)
    endpoint = await accepted.get()
    endpoint.set_close_callback(lambda: loop.call_soon_threadsafe(closed.set))
    for length in LENGTHS:
        await send(endpoint, mode, await receive(endpoint, mode, length))
    await closed.wait()
    listener.close()
    print("the client closed")


async def check(mode, port):
    endpoint = await ucxx.create_endpoint("127.0.0.1", port, connect_timeout=60)
    for length in LENGTHS:
        data = np.random.default_rng(length).integers(256, size=length, dtype=np.uint8)
        await send(endpoint, mode, data)
        assert bytes(await receive(endpoint, mode, length)) == bytes(data), length
    await endpoint.close()
    print("all echoed")


asyncio.run(serve(sys.argv[1]) if len(sys.argv) == 2 else check(sys.argv[1], int(sys.argv[2])))
