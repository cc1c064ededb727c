"""One NIXL agent reads and writes the memory of another, in another process, and notifies it."""

import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config

LENGTHS = [1, 100, 8193, 4 * 2**20 + 5]


def contents(seed):
    return [np.random.default_rng(seed).integers(256, size=n, dtype=np.uint8) for n in LENGTHS]


def holds(buffers, seed):
    return all(map(np.array_equal, buffers, contents(seed)))


def start_agent(name, buffers, pipe):
    """Returns the agent, the regions that it registered, and those of its peer."""
    agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=sys.argv[1] == "thread"))
    regions = [(buffer.ctypes.data, buffer.nbytes, 0) for buffer in buffers]
    agent.register_memory([(*region, "") for region in regions], "DRAM")
    pipe.send((agent.get_agent_metadata(), regions))
    metadata, remote = pipe.recv()
    agent.add_remote_agent(metadata)
    is_rucx = "librucx.so" in Path("/proc/self/maps").read_text()
    print(name, "runs on", "rucx" if is_rucx else "UCX", flush=True)
    return agent, regions, remote


def expect(agent, sender, message):
    while not (notifications := agent.get_new_notifs()):
        time.sleep(0.0001)
    assert notifications == {sender: [message]}, notifications


def target(pipe):
    buffers = contents(1)
    agent, _, _ = start_agent("target", buffers, pipe)
    expect(agent, "initiator", b"READ")
    agent.send_notif("initiator", b"now write")
    expect(agent, "initiator", b"WRITE")
    assert holds(buffers, 2), "the notification overtook the data"
    agent.send_notif("initiator", b"checked")
    while not pipe.poll(0.0001):
        agent.get_new_notifs()


def initiator(pipe):
    buffers = contents(0)
    agent, local, remote = start_agent("initiator", buffers, pipe)

    def transfer(operation):
        sides = [agent.get_xfer_descs(regions, "DRAM") for regions in (local, remote)]
        handle = agent.initialize_xfer(operation, *sides, "target", operation.encode())
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE", state
        agent.release_xfer_handle(handle)

    transfer("READ")
    assert holds(buffers, 1)
    expect(agent, "target", b"now write")
    for buffer, data in zip(buffers, contents(2), strict=True):
        buffer[:] = data
    transfer("WRITE")
    expect(agent, "target", b"checked")
    agent.remove_remote_agent("target")
    pipe.send("finished")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    peer = multiprocessing.get_context("spawn").Process(target=target, args=[theirs], daemon=True)
    # The target takes its wheel from any directory that is given.
    sys.path[:0] = sys.argv[2:]
    peer.start()
    theirs.close()
    initiator(ours)
    peer.join()
    assert peer.exitcode == 0, peer.exitcode
    print("all transferred")
