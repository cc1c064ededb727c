"""rucx at one end and stock UCX at the other, on UCX's wire."""

import re
from pathlib import Path

import pytest

from harness import Library, connect, require
from harness.cases import CaseRunner, read_cases
from harness.mpi import BROKEN, OPENMPI4, OPENMPI5, Launcher

pytestmark = pytest.mark.client
TESTS = Path(__file__).parent
MIXED = {"RUCX_UCX_PEERS": "y"}
QUIET = {"UCX_MEM_EVENTS": "no", "UCX_WARN_UNUSED_ENV_VARS": "n", "UCX_TCP_CM_REUSEADDR": "y"}

#: Cases of ucp/ that cannot have a side on each library.
UNFIT = {
    "am-largest_header": "each side asks its own library for the length",
    "buffering-absent_peers_take_what_they_take_on_ucx": "it has more than two processes",
    "tag_random-any_source": "it has more than two processes",
}
#: Cases that two processes on UCX 1.13 fail.
BEYOND_OLD_UCX = """
    am-sizes_and_protocols am-rendezvous_into_a_short_buffer am-copied_headers_arrive_in_order
    buffering-nor_does_any_send_in_peer_error_mode
    buffering-a_handler_gets_the_data_where_ucx_is_eager
    close-connected_peer_flush_closes close-connected_peer_force_closes close-peer_dies
    close-a_buffered_message_is_received_after_a_close memory-read_only_region memory-rkey_compare
    query-endpoint_transports rma-put_from_iov tag-hints
"""
#: These run between a client and a server too.
CONNECTED = [
    "tag-expected",
    "tag-probe",
    "tag-synchronous_send_waits_for_the_match",
    "am-sizes_and_protocols",
    "am-reply_endpoint",
    "am-rendezvous_not_fetched",
    "stream-random_pieces",
    "rma-endpoint_flush",
]


def two_sided_cases():
    """Those of ucp/ that UCX passes with a process on each side of a TCP connection."""
    for source in sorted((TESTS / "ucp").glob("*.c")):
        for name, labels in read_cases(source):
            case = f"{source.stem}-{name}"
            if case in UNFIT or "rucx_only" in labels or source.stem == "listener":
                continue
            marks = [pytest.mark.soak] if {"soak", "soak_on_ucx"} & set(labels) else []
            if "tcp" in labels:
                yield pytest.param(case, "tcp", marks=marks)
            if {"client", "client_tcp"} & set(labels) or case in CONNECTED:
                yield pytest.param(case, "client_tcp", marks=marks)


@pytest.fixture(params=["ucx", "ucx13"])
def ucx(request):
    return Library.find(request.param)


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


@pytest.fixture
def packaged(ucx):
    """The command for a program that comes with UCX, on that UCX or on rucx."""

    def command(library, program, *arguments, mixed=False):
        words = ["stdbuf", "-oL", require(ucx.prefix / "bin" / program), *arguments]
        if library.is_rucx:
            return [library.prefix / "bin/rucx", "run", *["--mixed"] * mixed, "--", *words]
        return library.command(*words)

    return command


def assert_runs_on(process, library):
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    assert f"{(library.prefix / 'lib').resolve()}/libucp.so" in maps
    assert ("librucx.so" in maps) == library.is_rucx


@pytest.mark.parametrize(
    "ucx", ["ucx", pytest.param("ucx13", marks=pytest.mark.soak)], indirect=True
)
@pytest.mark.parametrize(("case", "link"), list(two_sided_cases()))
def test_case(sides, ucx, run_case, case, link):
    if ucx.is_old and case in BEYOND_OLD_UCX.split():
        pytest.skip("two processes on UCX 1.13 fail it")
    if sides[1].is_old and case == "deprecated-ways_to_close":
        pytest.skip("UCX 1.13 aborts if its worker is destroyed within rucx's first large send")
    needs_setting = link == "tcp" or not case.startswith(("tag", "am", "stream", "close"))
    run_case(sides, case, link, MIXED if needs_setting else {})


@pytest.mark.parametrize("link", ["tcp", "client_tcp"])
@pytest.mark.parametrize(
    "settings",
    [
        "UCX_ADDRESS_VERSION=v2",
        "UCX_ADDRESS_DEBUG_INFO=y",
        "UCX_CM_USE_ALL_DEVICES=n",
        "UCX_RNDV_SCHEME=get_zcopy",
        "UCX_RNDV_THRESH=1",
        "UCX_RNDV_THRESH=inf",
        "UCX_TCP_RX_SEG_SIZE=8k",
        "UCX_TCP_RX_SEG_SIZE=8M UCX_TCP_TX_SEG_SIZE=8M",
    ],
)
def test_settings_that_both_sides_have(sides, run_case, link, settings):
    env = MIXED | dict(setting.split("=") for setting in settings.split())
    run_case(sides, "ucx_peer-large_messages_of_each_kind", link, env)


def test_first_protocols(sides, run_case):
    """Dask chose them for years. With them UCX 1.22 has no puts or gets."""
    run_case(sides, "tag-expected", "client_tcp", {"UCX_PROTO_ENABLE": "n"})


@pytest.mark.parametrize(
    ("case", "link"),
    [
        ("flush_outlasts_a_posted_receive", "tcp"),
        ("flush_outlasts_a_posted_receive", "client_tcp"),
        ("atomic_ends_after_a_fenced_get", "tcp"),
        ("records_are_unpacked_whole", "tcp"),
        ("records_are_unpacked_whole", "client_tcp"),
        ("access_outlasts_an_overlapping_region", "tcp"),
        ("endpoints_have_modes_of_their_own", "tcp"),
        ("forced_closes_spare_other_endpoints", "tcp"),
        ("messages_outlast_the_peers_close", "tcp"),
        ("worker_flush_needs_no_call_of_the_peer", "tcp"),
        ("worker_flush_needs_no_call_of_the_peer", "client_tcp"),
        ("order_is_kept_when_an_endpoint_comes_late", "late"),
    ],
)
def test_what_holds_between_two_of_ucx(sides, run_case, case, link):
    run_case(sides, f"ucx_peer-{case}", link, MIXED)


@pytest.mark.parametrize("under_way", [0, 1])
def test_forced_close_ends_its_message(ucx, rucx, run_case, under_way):
    env = MIXED | {"UCX_KEEPALIVE_INTERVAL": "200ms", "RUCX_ASYNC_PROGRESS": "n"}
    case = "ucx_peer-forced_close_ends_its_message"
    run_case((ucx, rucx), case, "tcp", env, f"under_way={under_way}")


@pytest.mark.parametrize("answer", ["accept", "reject"])
def test_the_owner_of_a_listener_decides(sides, run_case, answer):
    run_case(sides, "ucx_peer-server_decides", "client", {}, f"answer={answer}")


@pytest.mark.parametrize("ucx", ["ucx"], indirect=True)
def test_ipv6(sides, run_case):
    """UCX 1.13 does not reach another of its own that way."""
    env = MIXED | {"UCX_TCP_AF_PRIO": "inet6"}
    run_case(sides, "ucx_peer-server_decides", "client", env, "ipv6=1")
    run_case(sides, "ucx_peer-large_messages_of_each_kind", "tcp", env)


@pytest.mark.parametrize("host", ["10.77.0.1", "10.77.1.1"])
def test_lanes_are_chosen_again(sides, net, new_net, run_case, host):
    """With several devices UCX may replace its first lane. The ports decide who dials."""
    other = new_net()
    connect(net, other)
    connect(net, other, 1)
    for _ in range(6):
        run_case(sides, "ucx_peer-server_decides", "client", {}, f"host={host}")


def test_one_port_is_enough(ucx, rucx, run_case):
    """For a worker's address, and for the lanes of its clients."""
    env = MIXED | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    run_case((ucx, rucx), "ucx_peer-clients_come_at_once", "client_tcp", env)


def test_clients_that_pause_are_waited_for(rucx, stock, run_case):
    run_case((stock, rucx), "ucx_peer-clients_pause_before_they_speak", "client_tcp", {})


def test_an_atomic_may_overtake_the_wire_up(rucx, stock, net, new_net, run_case):
    connect(net, new_net())
    run_case((stock, rucx), "ucx_peer-atomic_overtakes_the_wire_up", "tcp", MIXED)


def test_a_busy_server_is_waited_for(rucx, stock, run_case):
    result = run_case((rucx, stock), "ucx_peer-server_decides", "client", {}, "seconds=6")
    assert result.output == ""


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


@pytest.mark.parametrize("ucx", ["ucx"], indirect=True)
def test_rucx_with_and_without_the_setting(rucx, packaged, net):
    server = net.start(packaged(rucx, "ucx_perftest", mixed=True))
    server.expect("Waiting for connection")
    net.run(packaged(rucx, "ucx_perftest", "127.0.0.1", "-t", "ucp_put_lat", "-n", 4, "-w", 1))
    server.wait()


@pytest.mark.parametrize("mode", ["tag", "stream", "am"])
def test_client_server(sides, ucx, compile_c, net_pair, mode):
    """Across two hosts, so that each library in turn has the lower address and dials."""
    connect(*net_pair, 1)
    program = compile_c(next((ucx.prefix / "share").rglob("ucp_client_server.c")))
    for here, there in (net_pair, net_pair[::-1]):
        options = ["stdbuf", "-oL", program, "-c", mode, "-s", 400000]
        server = here.start(sides[0].command(*options, valgrind=False), env=QUIET)
        server.expect("Waiting for connection")
        assert_runs_on(server, sides[0])
        command = sides[1].command(*options, "-a", here.address, valgrind=False)
        there.run(command, env=QUIET)
        server.expect("Waiting for connection")
        assert ("ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 15384) in server.stdout
        server.kill()


@pytest.mark.parametrize("protocol", [[], ["-A"]], ids=["tag", "am"])
def test_io_demo_validates_and_reconnects(sides, packaged, net, protocol):
    def start(library, *options, to_be_killed=False):
        command = packaged(library, "io_demo", "-q", "-d", "1:512K", *protocol, *options)
        # UCX never ends a receive whose sender died between two eager fragments.
        no_fragments = {"UCX_RNDV_THRESH": "4k"} if to_be_killed and library.is_rucx else {}
        return net.start(command, env=QUIET | no_fragments)

    def serve(to_be_killed=False):
        server = start(sides[0], to_be_killed=to_be_killed)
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
    server = serve(to_be_killed=True)
    client = start(sides[1], *traffic, "-i", 0, "-P", 0.05, "127.0.0.1", to_be_killed=True)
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


def test_a_silent_host_is_noticed(sides, packaged, net_pair):
    here, there = net_pair
    env = QUIET | {f"UCX_TCP_KEEP{name}": "1s" for name in ("IDLE", "INTVL")}
    env |= {"UCX_TCP_KEEPCNT": "1", "UCX_KEEPALIVE_INTERVAL": "1s"}
    server = here.start(packaged(sides[0], "io_demo"), env=env)
    server.expect("started listener")
    options = ["-i", 0, "-t", "inf", "-c", "inf", "-P", 0.05, here.address]
    client = there.start(packaged(sides[1], "io_demo", *options), env=env)
    client.expect(r"total:\d+ \| read")
    on_rucx, other_host = (server, there) if sides[0].is_rucx else (client, here)
    other_host.configure("ip", "address", "flush", "dev", "veth0")
    on_rucx.expect("Endpoint timeout")


def test_perftest(sides, packaged, net_pair, tmp_path):
    """Between two hosts with two links."""
    connect(*net_pair, 1)
    messages = ["tag_lat", "tag_bw", "tag_sync_lat", "tag_sync_bw", "ucp_am_lat", "ucp_am_bw"]
    messages += ["stream_lat", "stream_bw", "ucp_put_lat", "ucp_put_bw", "ucp_get"]
    atomics = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"]
    rows = [(test, size) for test in messages for size in (8, 500000)]
    rows += [(test, 8) for test in atomics]
    batch = tmp_path / "batch"
    batch.write_text("".join(f"{test}_{size} -t {test} -s {size}\n" for test, size in rows))
    (here, there), options = net_pair, ["-b", batch, "-n", 4, "-w", 1, "-f"]
    server = here.start(packaged(sides[0], "ucx_perftest", *options, mixed=True), env=QUIET)
    server.expect("Waiting for connection")
    assert_runs_on(server, sides[0])
    command = packaged(sides[1], "ucx_perftest", here.address, *options, mixed=True)
    output = there.run(command, env=QUIET).stdout
    assert all(re.search(rf"{test}_{size}\s+4\s", output) for test, size in rows), output
    server.wait()


@pytest.mark.parametrize("program", ["point_to_point", "collectives", "one_sided"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.soak)])
def test_open_mpi_with_ranks_on_both(rucx, ucx, compile_c, net, program, ranks):
    launcher = Launcher(OPENMPI4 if ucx.is_old else OPENMPI5, ucx, compile_c)
    binary = launcher.build(TESTS / f"mpi/programs/{program}.c")
    # The launcher has the others preload their UCX.
    on_rucx = ["env", "-u", "LD_PRELOAD", "EXPECTED_LIBRARY=rucx", rucx.prefix / "bin/rucx", "run"]
    job = [binary, *BROKEN.get(launcher.mpi, [])]
    command = [*job, ":", "-n", ranks, *on_rucx, "--all", "--mixed", "--", *job]
    result = launcher.run(net, ranks, command, env=QUIET, threads=2, timeout=60)
    assert f"passed on {2 * ranks} ranks" in result.stdout
    assert net.bytes_sent() > 1 << 20
