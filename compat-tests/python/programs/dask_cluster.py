"""Moves an array between the two worker processes of a Dask cluster that speaks UCX."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster


def main():
    cluster = LocalCluster(
        protocol="ucx", host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None
    )
    with cluster, Client(cluster, timeout=60) as client:
        first, second = client.nthreads()
        for address in (cluster.scheduler_address, first, second):
            assert address.startswith("ucx://"), address

        made = client.submit(np.arange, 2**21, workers=[first])
        doubled = client.submit(np.multiply, made, 2, workers=[second])
        assert np.array_equal(doubled.result(), np.arange(2**21) * 2)
        # `who_has` would not do: Dask drops spare copies every two seconds.
        fetched = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))[second]
        assert [(entry["who"], *entry["keys"]) for entry in fetched] == [(first, made.key)], fetched

        matrix = np.arange(1000 * 1000).reshape(1000, 1000)
        blocks = da.from_array(matrix, chunks=250)
        assert np.array_equal((blocks + blocks.T).compute(), matrix + matrix.T)
    print("all computed")


if __name__ == "__main__":
    main()
