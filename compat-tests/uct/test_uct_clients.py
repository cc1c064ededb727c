"""Programs that call UCT: Open MPI's btl/uct, UCX 1.22's ucx_perftest, and its example."""

import re

import pytest

from harness import REPO, STOCK_PREFIX, require
from harness.mpi import OPENMPI4, OPENMPI5, Launcher

pytestmark = pytest.mark.client

DEVICES = {"posix": "memory", "sysv": "memory", "cma": "memory", "tcp": "lo"}
UCP_TESTS = [
    "tag_lat",
    "tag_bw",
    "tag_sync_lat",
    "tag_sync_bw",
    "stream_lat",
    "stream_bw",
    "ucp_am_lat",
    "ucp_am_bw",
    "ucp_put_lat",
    "ucp_put_bw",
    "ucp_get",
    "ucp_add",
    "ucp_fadd",
    "ucp_swap",
    "ucp_cswap",
]
ATOMICS = ["add_lat", "add_mr", "fadd", "swap", "cswap"]


def uct_tests(transport):
    """Each test with each data layout that the transport has."""
    layouts = {
        "am": ["short", "shortiov", "bcopy", "zcopy"],
        "put": ["short", "bcopy"] + ["zcopy"] * (transport == "tcp"),
        "get": ["bcopy", "zcopy" if transport == "tcp" else "short"],
    }
    tests = ["am_lat", "am_bw", "put_lat", "put_bw", "get", "get_bw"]
    options = f"-x {transport} -d {DEVICES[transport]}"
    return [f"-t {test} {options}" for test in ATOMICS] + [
        f"-t {test} -D {layout} -s 4000 {options}"
        for test in tests
        for layout in layouts[test.split("_")[0]]
    ]


@pytest.mark.parametrize(
    ("domain", "skipped"),
    [
        pytest.param("posix", [], id="posix"),
        # pml/ob1 gets the whole of a large message, however short the receive is.
        pytest.param("tcp", ["truncation"], id="tcp", marks=pytest.mark.rucx_only("UCX hangs")),
    ],
)
def test_btl(library, compile_c, net, domain, skipped):
    """With no other BTL, whatever reaches another rank has gone through UCT."""
    launcher = Launcher(OPENMPI5, library, compile_c)
    settings = {"pml": "ob1", "btl": "self,uct", "btl_uct_memory_domains": domain}
    settings |= {"mpi_yield_when_idle": 1}
    env = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    job = launcher.build(REPO / "compat-tests/mpi/programs/point_to_point.c")
    assert "passed on 2 ranks" in launcher.run(net, 2, [job, *skipped], env=env).stdout


@pytest.mark.parametrize("mpi", [OPENMPI4, OPENMPI5], ids=str)
def test_open_mpi_starts_in_silence_with_its_defaults(rucx, compile_c, net, loader_log, mpi):
    job = Launcher(mpi, rucx, compile_c).build(REPO / "examples/mpi_ring.c")
    preload = ":".join(str(rucx.prefix / f"lib/libuc{layer}.so.0") for layer in "ptsm")
    mpirun = [mpi.tool("mpirun"), "--allow-run-as-root", "--oversubscribe", "-n", 2]
    env = {"LD_PRELOAD": preload, "TMPDIR": net.cwd}
    result = net.run([*mpirun, job], env=env | loader_log.env)
    assert ": 0 words damaged" in result.stdout
    assert result.stderr == ""
    loader_log.assert_only(rucx)


@pytest.mark.parametrize(
    ("tests", "env"),
    [
        pytest.param([f"-t {test}" for test in UCP_TESTS], {}, id="ucp"),
        pytest.param([f"-t {test}" for test in UCP_TESTS], {"UCX_TLS": "tcp"}, id="ucp-tcp"),
        pytest.param(uct_tests("posix"), {}, id="uct-posix"),
        pytest.param(uct_tests("tcp"), {}, id="uct-tcp"),
    ],
)
def test_stock_perftest(rucx, net, loader_log, tests, env):
    perftest = require(STOCK_PREFIX / "bin/ucx_perftest")
    for test in tests:
        # The server of a UCT test needs the options too.
        command = rucx.client_command("stdbuf", "-oL", perftest, *test.split(), "-n", 20, "-w", 2)
        server = net.start(command, env=env | loader_log.env)
        server.expect("Waiting for connection")
        client = net.run([*command, "127.0.0.1"], env=env | loader_log.env)
        assert re.search(r"^Final: +20 ", client.stdout, re.MULTILINE), test
        assert "ERROR" not in client.output + server.wait().output, test
    loader_log.assert_only(rucx)


@pytest.mark.parametrize(
    ("transport", "style"),
    [("posix", "-i"), ("posix", "-b"), ("sysv", "-b"), ("tcp", "-i"), ("tcp", "-b"), ("tcp", "-z")],
)
def test_hello_world(library, compile_c, net, loader_log, transport, style):
    source = require(STOCK_PREFIX / "share/ucx/examples/uct_hello_world.c")
    options = [style, "-t", transport, "-d", DEVICES[transport], "-s", 27]
    program = compile_c(source, prefix=library.prefix)
    command = library.command("stdbuf", "-oL", program, *options, valgrind=False)
    server = net.start(command, env=loader_log.env)
    server.expect("Waiting for connection")
    net.run([*command, "-n", "127.0.0.1"], env=loader_log.env)
    assert "ABCDEFGHIJKLMNOPQRSTUVWXYZ" in server.wait().stdout
    loader_log.assert_only(library)
