"""rucx at one end and stock UCX at the other, on UCX's wire."""

import re
import sysconfig
from pathlib import Path

import pytest

from harness import STOCK_PREFIX, Library, require
from harness.cases import CaseRunner
from harness.mpi import OPENMPI5, Launcher

pytestmark = pytest.mark.client
TESTS = Path(__file__).parent
DEBIAN = Path("/usr/lib") / sysconfig.get_config_var("MULTIARCH")
MIXED = {"RUCX_UCX_PEERS": "y"}
QUIET = {"UCX_MEM_EVENTS": "no", "UCX_WARN_UNUSED_ENV_VARS": "n", "UCX_TCP_CM_REUSEADDR": "y"}

#: Cases of ucp/ whose two processes take the same steps on either library.
MESSAGES = [
    "tag-expected",
    "tag-probe",
    "tag-synchronous_send_waits_for_the_match",
    "tag-truncated_synchronous_send_completes",
    "am-sizes_and_protocols",
    "am-reply_endpoint",
    "am-rendezvous_not_fetched",
    "stream-random_pieces",
]
ACCESSES = [
    "rma-contiguous",
    "rma-endpoint_flush",
    "rma-fence_orders_puts",
    "atomic-every_operation",
]
CASES = [
    *[(case, "tcp") for case in [*MESSAGES, *ACCESSES, "stream-pairing_and_poll"]],
    *[(case, "client_tcp") for case in [*MESSAGES, "stream-peer_closes"]],
]


@pytest.fixture(params=["1.22", pytest.param("1.13", marks=pytest.mark.soak)])
def ucx(request, stock, tmp_path):
    if request.param == "1.22":
        return stock
    require(DEBIAN / "libucp.so.0")
    (tmp_path / "debian").mkdir()
    (tmp_path / "debian/lib").symlink_to(DEBIAN)
    return Library("ucx", tmp_path / "debian")


@pytest.fixture(params=["rucx_first", "ucx_first"])
def sides(request, rucx, ucx):
    return (rucx, ucx) if request.param == "rucx_first" else (ucx, rucx)


@pytest.fixture
def run_case(compile_c, net):
    def run(sides, case, link, env, *more):
        options = [*more, f"link={link}", f"peer_library={sides[1].prefix / 'lib'}"]
        runner = CaseRunner(TESTS / "ucp", compile_c, net)
        return runner(sides[0], *case.split("-"), *options, env=QUIET | env)

    return run


def packaged(library, program, *arguments, mixed=False):
    """Runs a program of the UCX 1.22 package, whose run path only a preload overrides."""
    command = ["stdbuf", "-oL", require(STOCK_PREFIX / "bin" / program), *arguments]
    if library.is_rucx:
        return [library.prefix / "bin/rucx", "run", *["--mixed"] * mixed, "--", *command]
    preloads = ":".join(str(library.prefix / f"lib/libuc{layer}.so.0") for layer in "ptsm")
    return ["env", f"LD_PRELOAD={preloads}", *command]


def assert_runs_on(process, library):
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    assert f"{(library.prefix / 'lib').resolve()}/libucp.so" in maps
    assert ("librucx.so" in maps) == library.is_rucx


@pytest.mark.parametrize(("case", "link"), CASES)
def test_case(sides, run_case, case, link):
    if case.startswith("tag") and sides[1].prefix.name == "debian":
        pytest.skip("the case reads the info of a receive that ends at once, which UCX 1.13 lacks")
    if case == "am-sizes_and_protocols" and sides[0].prefix.name == "debian":
        pytest.skip("UCX 1.13 garbles the header of a generic message, also between two of its own")
    run_case(sides, case, link, MIXED if link == "tcp" else {})


@pytest.mark.parametrize(
    ("link", "setting"),
    [
        ("tcp", "UCX_ADDRESS_VERSION=v2"),
        ("tcp", "UCX_ADDRESS_DEBUG_INFO=y"),
        ("client_tcp", "UCX_ADDRESS_VERSION=v2"),
    ],
)
def test_forms_of_addresses(sides, run_case, link, setting):
    run_case(sides, "am-reply_endpoint", link, MIXED | dict([setting.split("=")]))


def test_accesses_between_a_client_and_its_server(sides, run_case):
    run_case(sides, "rma-endpoint_flush", "client_tcp", MIXED)


@pytest.mark.parametrize(
    ("env", "offset", "cause"), [({}, 0, "need RUCX_UCX_PEERS=y"), (MIXED, 4092, "not mapped")]
)
def test_put_is_refused(ucx, rucx, run_case, env, offset, cause):
    result = run_case((ucx, rucx), "ucx_peer-put_is_refused", "client_tcp", env, f"offset={offset}")
    assert cause in result.stderr


@pytest.mark.parametrize(("topic", "case"), [("tag", "probe"), ("rma", "endpoint_flush")])
def test_two_of_rucx_keep_shared_memory(rucx, compile_c, net, topic, case):
    CaseRunner(TESTS / "ucp", compile_c, net)(rucx, topic, case, "link=shm", env=MIXED)
    assert net.bytes_sent() == 0


def test_rucx_with_and_without_the_setting(rucx, net):
    server = net.start(packaged(rucx, "ucx_perftest", mixed=True))
    server.expect("Waiting for connection")
    net.run(packaged(rucx, "ucx_perftest", "127.0.0.1", "-t", "ucp_put_lat", "-n", 4, "-w", 1))
    server.wait()


@pytest.mark.parametrize("mode", ["tag", "stream", "am"])
def test_client_server(sides, compile_c, net_pair, mode):
    """Across two hosts, so that each library in turn has the lower address and dials the lane."""
    program = compile_c(require(STOCK_PREFIX / "share/ucx/examples/ucp_client_server.c"))
    for here, there in (net_pair, net_pair[::-1]):
        options = ["stdbuf", "-oL", program, "-c", mode, "-s", 400000]
        server = here.start(sides[0].command(*options, valgrind=False), env=QUIET)
        server.expect("Waiting for connection")
        assert_runs_on(server, sides[0])
        command = sides[1].command(*options, "-a", here.address, valgrind=False)
        assert "received FIN message" in there.run(command, env=QUIET).stdout
        server.expect("Waiting for connection")
        assert ("ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 15384) in server.stdout
        server.kill()


@pytest.mark.parametrize("protocol", [[], ["-A"]], ids=["tag", "am"])
def test_io_demo_validates_and_reconnects(sides, net, protocol):
    def start(library, *options):
        command = packaged(library, "io_demo", "-q", "-d", "1:512K", *protocol, *options)
        return net.start(command, env=QUIET)

    def serve():
        server = start(sides[0])
        server.expect("started listener")
        assert_runs_on(server, sides[0])
        return server

    def await_operations(client):
        client.expect("Connected to server")
        assert_runs_on(client, sides[1])
        completed = 0
        while completed < 200:
            completed += int(client.expect(r"\[DEMO\].* total:(\d+) \| read")[1])

    traffic = ["-o", "read,write", "-w", 16, "-a", 16, "-t", "inf", "-c", "inf", "-y", 0.2]
    server = serve()
    client = start(sides[1], *traffic, "-i", 0, "-P", 0.05, "127.0.0.1")
    await_operations(client)
    server.kill()
    client.expect("disconnection completed")
    server = serve()
    await_operations(client)
    client.kill()
    server.expect("disconnection completed")
    output = start(sides[1], *traffic, "-i", 200, "127.0.0.1").wait().stdout
    assert sum(map(int, re.findall(r"total:(\d+) \| read", output))) == 200
    server.expect("disconnection completed")


def test_perftest(rucx, stock, net, tmp_path):
    messages = ["tag_lat", "tag_bw", "tag_sync_lat", "tag_sync_bw", "ucp_am_lat", "ucp_am_bw"]
    messages += ["stream_lat", "stream_bw", "ucp_put_lat", "ucp_put_bw", "ucp_get"]
    atomics = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"]
    rows = [(test, size) for test in messages for size in (8, 500000)]
    rows += [(test, 8) for test in atomics]
    batch = tmp_path / "batch"
    batch.write_text("".join(f"{test}_{size} -t {test} -s {size}\n" for test, size in rows))
    for port, (first, second) in enumerate([(rucx, stock), (stock, rucx)], 13337):
        options = ["-b", batch, "-p", port, "-n", 4, "-w", 1, "-f"]
        server = net.start(packaged(first, "ucx_perftest", *options, mixed=True), env=QUIET)
        server.expect("Waiting for connection")
        assert_runs_on(server, first)
        command = packaged(second, "ucx_perftest", "127.0.0.1", *options, mixed=True)
        output = net.run(command, env=QUIET).stdout
        assert all(re.search(rf"{test}_{size}\s+4\s", output) for test, size in rows), output
        server.wait()


@pytest.mark.parametrize(
    "program", ["point_to_point", pytest.param("collectives", marks=pytest.mark.soak)]
)
def test_open_mpi_with_ranks_on_both(rucx, stock, compile_c, net, program):
    launcher = Launcher(OPENMPI5, stock, compile_c)
    binary = launcher.build(TESTS / f"mpi/programs/{program}.c")
    on_rucx = ["env", "EXPECTED_LIBRARY=rucx", rucx.prefix / "bin/rucx", "run", "--all", "--mixed"]
    launcher.run(net, 1, [binary, ":", "-n", 1, *on_rucx, "--", binary], env=QUIET, timeout=40)
    assert net.bytes_sent() > 1 << 20
