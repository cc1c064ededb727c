"""The harness notices what it exists to notice."""

import sys
from pathlib import Path

import pytest

from harness import Library

PROBE = Path(__file__).with_name("probe.c")


def test_one_binary_runs_on_the_chosen_library(library, compile_c, net, loader_log):
    result = net.run(library.command(compile_c(PROBE)), env=loader_log.env)
    assert result.stdout == "1.22.0\n"
    loader_log.assert_only(library)


def test_the_wrong_library_is_noticed(library, compile_c, net, loader_log):
    impostor = Library("ucx" if library.is_rucx else "rucx", library.prefix)
    result = net.run(impostor.command(compile_c(PROBE)), env=loader_log.env, check=False)
    assert result.returncode == 1
    assert f"expected only {impostor.name}" in result.stderr
    with pytest.raises(AssertionError, match="never loaded"):
        loader_log.assert_only(impostor)


def test_a_missed_deadline_kills_descendants_and_shows_output(net):
    process = net.start(["sh", "-c", "setsid sleep 600 & echo child $!; wait"])
    child = process.expect(r"child (\d+)")[1]
    with pytest.raises(pytest.fail.Exception, match=f"(?s)did not finish.*child {child}"):
        process.wait(timeout=0.1)
    net.run(["sh", "-c", f"while test -e /proc/{child}/exe; do :; done"])


def test_a_pair_of_namespaces_talks_over_its_link(net_pair):
    a, b = net_pair
    assert a.run(["ls", "/sys/class/net"]).stdout.split() == ["lo", "veth0"]
    serve = f"s = create_server(('{a.address}', 7000)); print('up'); print(s.accept()[1][0])"
    server = a.start([sys.executable, "-uc", f"from socket import *; {serve}"])
    server.expect("up")
    b.run([sys.executable, "-c", f"from socket import *; create_connection(('{a.address}', 7000))"])
    assert server.wait().stdout.split() == ["up", b.address]
    assert b.bytes_sent("veth0") > 0
