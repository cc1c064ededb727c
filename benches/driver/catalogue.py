"""Every row and its target. The rows of a group take turns, and share their processes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from driver import patterns
from driver.model import KIB, MIB, Probe, Row, Score, Setup, Unit, size_name
from driver.setups import MPI, MPI_CROWDED, MPI_OWN_SHM, OWN_SHM, UCX

SHM = Setup()
TCP = Setup(env=("UCX_TLS=tcp",))
TUNED_UCX = Setup(library="ucx", env=(*TCP.env, "UCX_TCP_TX_SEG_SIZE=1M", "UCX_TCP_RX_SEG_SIZE=1M"))
ALONE = Setup(options=("--ranks=1",))
FLOOR = Setup("floor")

FLOOR_RING, FLOOR_CMA = "floor ring", "floor cma"
#: Just past the size from which local messages are announced, where a cliff would show.
SWITCH = 32 * KIB + 1
SMALL_AND_LARGE = (8, 4 * KIB, SWITCH, MIB)


def _versus(name: str, probe: Probe, target: float | None) -> Row:
    unit = Unit.RATE if "_bw" in probe.case else Unit.TIME
    return Row(name, unit, probe, {UCX: probe.on_ucx}, target)


def _sized(name: str, setup: Setup, case: str, targets: Mapping[int, float]) -> Iterator[Row]:
    for size, target in targets.items():
        yield _versus(f"{name} {size_name(size)}", Probe(setup, case, size), target)


def _par(*sizes: int) -> dict[int, float]:
    return dict.fromkeys(sizes, 1.0)


def _both(name: str, setup: Setup, channel: str, *sizes: int) -> Iterator[Row]:
    yield from _sized(f"{name} latency", setup, f"{channel}_lat", _par(*sizes))
    yield from _sized(f"{name} stream", setup, f"{channel}_bw", _par(*sizes))


def _growth(name: str, large: Probe, label: str, small: Probe, target: float) -> Row:
    extras = {UCX: large.on_ucx, f"{UCX} {label}": small.on_ucx}
    return Row(name, Unit.TIME, large, {label: small}, target, Score.GROWTH, extras)


def _limit(name: str, unit: Unit, probe: Probe, target: float, ucx: Probe | None = None) -> Row:
    return Row(name, unit, probe, {}, target, Score.LIMIT, {UCX: ucx or probe.on_ucx}, rounds=1)


def _shared_memory() -> Iterator[Row]:
    latency = {8: 1.2, 256: 1.1, 4 * KIB: 1.1, 64 * KIB: 1.3, MIB: 1.6}
    stream = {8: 2, 4 * KIB: 1.5, 64 * KIB: 1.5, MIB: 1.7, 16 * MIB: 2}
    yield from _sized("shm tag latency", SHM, "tag_lat", latency)
    yield from _sized("shm tag touched latency", SHM, "tag_touch", _par(32 * KIB, 64 * KIB, MIB))
    yield from _sized("shm tag stream", SHM, "tag_bw", stream)
    yield from _sized("shm am latency", SHM, "am_lat", latency)
    yield from _sized("shm am stream", SHM, "am_bw", _par(*SMALL_AND_LARGE))
    yield from _both("shm ucp_stream", SHM, "stream", *SMALL_AND_LARGE)
    yield from _both("shm iov", SHM, "iov", 256, SWITCH, MIB)
    yield from _both("shm generic", SHM, "generic", 256, SWITCH, MIB)


def _remote_memory() -> Iterator[Row]:
    for memory, atomic_target in (("allocated", 1.3), ("registered", 1.0)):
        for verb in ("put", "get"):
            name = f"shm {verb} {memory}"
            yield from _sized(f"{name} latency", SHM, f"{verb}_lat_{memory}", _par(8))
            yield from _sized(f"{name} stream", SHM, f"{verb}_bw_{memory}", _par(8, SWITCH, MIB))
        yield _versus(
            f"shm fetch-and-add {memory}",
            Probe(SHM, f"fadd_{memory}", 8),
            atomic_target,
        )


def _modes() -> Iterator[Row]:
    yield from _both("shm multi", Setup(options=("--multi",)), "tag", 8, SWITCH)
    yield from _both("shm sleeping", Setup(options=("--sleep",)), "tag", 8, SWITCH, MIB)
    yield from _sized("shm no-cma stream", Setup(options=("--deny-cma",)), "tag_bw", _par(MIB))
    normal = Probe(SHM, "tag_lat", 8)
    watched = replace(normal, setup=Setup(options=("--peer-errors",)))
    yield _growth("shm peer-error latency 8 B", watched, "normal", normal, 1.1)


def _overlap() -> Iterator[Row]:
    # The sender computes for 200 ms, so a receiver that needs it takes longer than that.
    busy = _limit("shm busy sender 16 MiB", Unit.TIME, Probe(SHM, "busy_sender", 16 * MIB), 0.1)
    yield replace(busy, rounds=5)
    for link, setup, limit in (("shm", SHM, 100e-6), ("tcp", TCP, 200e-6)):
        for verb, case in (("get", "busy_get"), ("fetch-and-add", "busy_fadd")):
            name = f"{link} busy target {verb} 8 B"
            yield replace(_limit(name, Unit.TIME, Probe(setup, case, 8), limit), rounds=9)
        share = Probe(setup, "thread_share", 8)
        yield replace(_limit(f"{link} service thread's share", Unit.SHARE, share, 0.005), rounds=5)
        mpi = replace(MPI, env=("UCX_TLS=tcp,self",)) if setup is TCP else MPI
        yield _versus(f"{link} mpi task counter", Probe(mpi, "counter", 8), 1.5)
    asleep, polling = (Probe(TCP, f"both_{state}", 16 * MIB) for state in ("asleep", "polling"))
    yield replace(_growth("tcp both asleep 16 MiB", asleep, "polling", polling, 1.3), rounds=9)


def _tcp() -> Iterator[Row]:
    yield from _sized("tcp tag latency", TCP, "tag_lat", {8: 1.15})
    yield from _sized("tcp tag stream", TCP, "tag_bw", {8: 5, 4 * KIB: 3, MIB: 4})
    large = Probe(TCP, "tag_bw", MIB)
    tuned = {"tuned UCX": replace(large, setup=TUNED_UCX)}
    yield Row("tcp tuned stream 1 MiB", Unit.RATE, large, tuned, 0.95)
    yield from _both("tcp am", TCP, "am", 8, MIB)


def _mixed() -> Iterator[Row]:
    """One rank on each library, against two on UCX. The first rank is a stream's origin."""
    env = (*TCP.env, "RUCX_UCX_PEERS=y")
    outward, inward = Setup(second="ucx", env=env), Setup(library="ucx", second="rucx", env=env)
    channels, sizes = {"tag": "tag", "am": "am", "ucp_stream": "stream"}, _par(8, 64 * KIB, MIB)
    for name, channel in channels.items():
        yield from _sized(f"mixed {name} latency", outward, f"{channel}_lat", sizes)
    for way, setup in (("to", outward), ("from", inward)):
        for name, channel in channels.items():
            yield from _sized(f"mixed {name} stream {way} UCX", setup, f"{channel}_bw", sizes)
        for verb in ("put", "get"):
            latency, stream = (f"{verb}_{kind}_registered" for kind in ("lat", "bw"))
            yield from _sized(f"mixed {verb} latency {way} UCX", setup, latency, _par(8))
            yield from _sized(f"mixed {verb} stream {way} UCX", setup, stream, sizes)
        yield _versus(f"mixed fetch-and-add {way} UCX", Probe(setup, "fadd_registered", 8), 1.0)


def _links() -> Iterator[Row]:
    def stream(setup: Setup) -> Probe:
        return Probe(setup, "tag_bw", 4 * MIB, window=4)

    capped = replace(TCP, network="capped flows")
    single = {"one connection": stream(replace(capped, env=(*TCP.env, "RUCX_TCP_STREAMS=1")))}
    # Two connections must give what two links do.
    yield Row("link capped flows stream 4 MiB", Unit.RATE, stream(capped), single, 1.7)
    one = {"one link": stream(replace(TCP, network="one link"))}
    two = stream(replace(TCP, network="two links"))
    yield Row("link two links stream 4 MiB", Unit.RATE, two, one, 1.7)


def _open_mpi() -> Iterator[Row]:
    for name, case, size, target in (
        ("latency", "mpi_lat", 8, 1.1),
        ("stream", "mpi_bw", 8, 1.3),
        ("stream", "mpi_bw", MIB, 1.6),
    ):
        row = _versus(f"mpi {name} {size_name(size)}", Probe(MPI, case, size), target)
        own = replace(row.subject, setup=MPI_OWN_SHM)
        yield replace(row, baselines=row.baselines | {OWN_SHM: own})
    yield from _sized("mpi 8 ranks allreduce", MPI_CROWDED, "allreduce", _par(8))
    yield from _sized("mpi 8 ranks alltoall", MPI_CROWDED, "alltoall", _par(KIB, 256 * KIB))


def _matching() -> Iterator[Row]:
    for queue in ("posted", "unexpected"):
        for mask, wording in (("exact", "exact"), ("any", "any-source")):
            few = Probe(ALONE, f"{queue}_{mask}", 20, milliseconds=10)
            name = f"match {queue} {wording} 20000 queued"
            yield _growth(name, replace(few, size=20_000), "20 queued", few, 3)


def _queues() -> Iterator[Row]:
    """UCX cannot cancel a send, which two of these need."""
    for case, wording in (
        ("cancel", "cancel a send"),
        ("masks", "receive with nine masks"),
        ("flush", "flush"),
        ("close", "close beside unmatched sends"),
        ("close_stream", "close with unread bytes"),
    ):
        few = Probe(SHM, f"queue_{case}", 3000)
        many = replace(few, size=10 * few.size)
        name = f"queue of {many.size} {wording}"
        yield Row(name, Unit.TIME, many, {f"queue of {few.size}": few}, 3, Score.GROWTH, rounds=5)


def _idle_peers() -> Iterator[Row]:
    for name, case in (("progress", "idle_progress"), ("latency 8 B", "tag_lat")):
        one, many = (Probe(Setup(options=(f"--idle={peers}",)), case, 8) for peers in (1, 128))
        yield _growth(f"idle 128 peers {name}", many, "1 peer", one, 1.5)


def _footprint() -> Iterator[Row]:
    alone, pair = replace(ALONE, fresh=True), Setup(fresh=True)
    yield _versus("create context and worker", Probe(alone, "create", 0), 10)
    yield _versus("create and pack address", Probe(alone, "create_and_pack", 0), None)
    yield _limit("memory of a worker", Unit.BYTES, Probe(alone, "worker_memory", 0), MIB)
    crowd = Setup(options=("--ranks=128",), confined=True, fresh=True)
    exchange = Probe(crowd, "all_to_all_memory", 4 * KIB)
    yield _limit("memory per rank of 128", Unit.BYTES, exchange, 4 * MIB)
    for name, unit, case, target in (
        ("memory", Unit.BYTES, "endpoint_memory", 512),
        ("descriptors", Unit.COUNT, "endpoint_descriptors", 0.001),
    ):
        # UCX maps a segment for each endpoint, and the kernel allows 65,530 mappings.
        many, fewer = Probe(pair, case, 100_000), Probe(pair, case, 500).on_ucx
        yield _limit(f"{name} per unused endpoint", unit, many, target, fewer)


def _sweep_point(transport: str, setup: Setup, kind: str, size: int) -> Row:
    series = f"sweep {transport} {'latency' if kind == 'lat' else 'stream'}"
    window = min(64, 128 * MIB // max(size, 1))
    probe = Probe(setup, f"tag_{kind}", size, window, milliseconds=8)
    extras = {}
    if setup is SHM and size.bit_count() == 1 and size.bit_length() % 2:
        extras = {
            OWN_SHM: replace(probe, setup=MPI_OWN_SHM, case=f"mpi_{kind}"),
            FLOOR_RING: replace(probe, setup=FLOOR, case=f"ring_{kind}"),
        }
        if size >= 4 * KIB:
            extras[FLOOR_CMA] = replace(probe, setup=FLOOR, case=f"cma_{kind}")
    row = _versus(f"{series} {size_name(size)}", probe, 1.0)
    return replace(row, extras=extras, rounds=5, series=series)


def _sweep(transport: str, setup: Setup, sizes: set[int]) -> Iterator[Row]:
    for kind in ("lat", "bw"):
        for size in sorted(sizes):
            yield _sweep_point(transport, setup, kind, size)


def rdma_groups(port: str) -> list[list[Row]]:
    """Through one port, with no targets. For `rc`, UCX takes its mlx5 path if it can."""

    def rows(transport: str) -> Iterator[Row]:
        setup = Setup(env=(f"UCX_TLS={transport}", f"UCX_NET_DEVICES={port}"), network="host")
        for kind, case in (("latency", "tag_lat"), ("stream", "tag_bw")):
            for size in SMALL_AND_LARGE:
                name = f"{transport} tag {kind} {size_name(size)}"
                yield _versus(name, Probe(setup, case, size), None)

    return [list(rows(transport)) for transport in ("rc", "rc_v", "ud_v")]


def groups() -> list[list[Row]]:
    # Protocols tend to switch just past a power of two.
    odd = {0, 3, 101, 777, 3001, 12_345, 50_001, 200_003, 777_777, 3_000_001}
    shm_sizes = odd | {1 << n for n in range(27)} | {(1 << n) + 1 for n in range(4, 23)}
    tcp_sizes = odd | {1 << n for n in range(4, 27, 2)}
    return [
        list(rows)
        for rows in (
            *patterns.groups(),
            _shared_memory(),
            _remote_memory(),
            _modes(),
            _overlap(),
            _tcp(),
            _mixed(),
            _links(),
            _open_mpi(),
            _matching(),
            _queues(),
            _idle_peers(),
            _footprint(),
            _sweep("shm", SHM, shm_sizes),
            _sweep("tcp", TCP, tcp_sizes),
        )
    ]
