"""A Dask cluster goes on computing while its workers are restarted through the given launcher."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster


def is_on_rucx():
    return "librucx.so" in Path("/proc/self/maps").read_text()


def start_worker(cluster, name, launcher=()):
    options = ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1", "--protocol=ucx"]
    module = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    return subprocess.Popen([*launcher, *module, *options, f"--name={name}"])


def main():
    cluster = LocalCluster(protocol="ucx", host="127.0.0.1", n_workers=0, dashboard_address=None)
    with cluster, Client(cluster, timeout=60) as client:
        workers = [start_worker(cluster, f"old{place}") for place in range(2)]
        client.wait_for_workers(2)
        data, factor = client.submit(np.arange, 2**19), 1
        for replaced in range(3):
            assert sum(client.run(is_on_rucx).values()) == replaced
            for address in [*client.nthreads()] * 2:
                data = client.submit(np.multiply, data, 3, workers=[address])
                factor *= 3
            assert np.array_equal(data.result(), np.arange(2**19) * factor)
            if replaced < 2:
                workers.append(start_worker(cluster, f"new{replaced}", sys.argv[1:]))
                client.wait_for_workers(3)
                assert client.retire_workers(names=[f"old{replaced}"], close_workers=True)
                workers[replaced].wait()
        assert not is_on_rucx()
        print("all computed", flush=True)
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    main()
