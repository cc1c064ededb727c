"""The example programs that the UCX 1.22 package installs, compiled against the tested headers."""

import string

import pytest

from harness import STOCK_PREFIX, require
from harness.traffic import TRANSPORTS

pytestmark = pytest.mark.client


def message(length):
    """What the examples send: the alphabet, over and over, and a terminator."""
    return (string.ascii_uppercase * (length // 26 + 1))[: length - 1]


@pytest.fixture(params=TRANSPORTS, ids=str)
def start(request, library, compile_c, net, loader_log):
    """Starts an example, with its output unbuffered."""

    def start(name, *arguments):
        source = require(STOCK_PREFIX / f"share/ucx/examples/{name}.c")
        program = compile_c(source, prefix=library.prefix)
        command = library.command("stdbuf", "-oL", program, *arguments, valgrind=False)
        return net.start(command, env=request.param.env | loader_log.env)

    return start


@pytest.mark.parametrize("length", [16, 1 << 20])
@pytest.mark.parametrize("waiting", ["-b", "-w", "-f"], ids=["poll", "wait", "eventfd"])
def test_hello_world(start, library, loader_log, waiting, length):
    server = start("ucp_hello_world", waiting, "-s", length)
    server.expect("Waiting for connection")
    client = start("ucp_hello_world", waiting, "-s", length, "-n", "127.0.0.1")
    assert message(length) in client.wait().stdout.splitlines()
    server.wait()
    loader_log.assert_only(library)


@pytest.mark.parametrize(("length", "buffers"), [(16, 1), (1 << 20, 1), (50000, 3)])
@pytest.mark.parametrize("mode", ["tag", "stream", "am"])
def test_client_server(start, library, loader_log, mode, length, buffers):
    # The example's handler has one buffer, which a second active message could overwrite.
    iterations = 1 if mode == "am" else 2
    options = ["-c", mode, "-s", length, "-v", buffers, "-i", iterations]
    server = start("ucp_client_server", *options)
    server.expect("Waiting for connection")
    # The server runs until it is killed, and serves one client after another.
    for _ in range(2):
        client = start("ucp_client_server", *options, "-a", "127.0.0.1")
        assert "received FIN message" in client.wait().stdout
        server.expect("Waiting for connection")
    intact = server.stdout.splitlines().count(message(length) + ".")
    assert intact == 2 * iterations * buffers
    loader_log.assert_only(library)
