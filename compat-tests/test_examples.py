"""The programs in examples/."""

import pytest

from harness import REPO, require

EXAMPLES = REPO / "examples"


@pytest.fixture
def client_server(library, compile_c):
    program = compile_c(EXAMPLES / "client_server.c", prefix=library.prefix)
    return lambda *arguments: library.command(program, *arguments)


@pytest.mark.parametrize("transports", ["all", "tcp"])
def test_pingpong(library, compile_c, net, transports):
    program = compile_c(EXAMPLES / "pingpong.c", prefix=library.prefix)
    result = net.run(library.command(program), env={"UCX_TLS": transports})
    assert ("over tcp" in result.stdout) == (transports == "tcp")
    assert "arrived intact" in result.stdout
    assert result.stderr == ""


def test_client_and_server(client_server, net):
    server = net.start(client_server("listen", "127.0.0.1", 0))
    port = server.expect(r"listening on port (\d+)")[1]
    client = net.run(client_server("connect", "127.0.0.1", port, "hello there"))
    assert client.output == "HELLO THERE\n"
    assert server.wait().stderr == ""


def test_a_client_without_a_server_fails(client_server, net):
    result = net.run(client_server("connect", "127.0.0.1", 13337, "anyone?"), check=False)
    assert result.returncode == 1
    assert result.stderr


def test_the_demo(rucx, net, loader_log):
    require("/usr/bin/mpicc")
    result = net.run([EXAMPLES / "demo", rucx.prefix], env=loader_log.env)
    assert "arrived intact" in result.stdout
    assert ": 0 words damaged" in result.stdout
    loader_log.assert_only(rucx)
