"""The RDMA tests, and the emulated machine in which they run."""
