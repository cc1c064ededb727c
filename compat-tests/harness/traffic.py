"""Proves that a client's data travels through UCX, and by which transport.

Only UCX reads UCX_TLS. A client whose payload moves to or from the network device as that
variable changes is therefore sending through UCX.
"""

from dataclasses import dataclass

from harness.namespace import Namespace

#: Every client program moves more than this, and every launcher less.
PAYLOAD = 2 << 20


@dataclass(frozen=True)
class Transport:
    name: str
    env: dict[str, str]

    def __str__(self) -> str:
        return self.name

    def assert_carried_payload(self, net: Namespace, device: str = "lo") -> None:
        sent = net.bytes_sent(device)
        assert (sent > PAYLOAD) == (self is TCP), f"{sent} bytes crossed {device} in a {self} run"


#: Local peers must choose shared memory without being told.
SHM = Transport("shm", {})
TCP = Transport("tcp", {"UCX_TLS": "tcp,self"})
TRANSPORTS = [SHM, TCP]
