"""The verbs transports and rdmacm, on Soft-RoCE in the guest or on a real adapter.

To add a test, give `check` a function that makes its job. A C case in this directory needs only its
links as labels: `CASE(name, rc, ud, lossy_ud)`.
"""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from harness import Library
from harness.cases import read_cases
from harness.mpi import MPICH5, OPENMPI5
from rdma.batch import SOFT_ROCE, Fabric, Job, run_jobs
from rdma.jobs import (
    LINKS,
    LOSSY_UD,
    NOT_ON_RDMA,
    ON_SLOW_LINKS,
    RC,
    UD,
    WHILE_AWAY,
    Jobs,
    link_options,
    rust_tests,
)

HERE = Path(__file__).parent
UCP = HERE.parent / "ucp"
MPI = HERE.parent / "mpi/programs"
SOAK = [pytest.mark.soak]


@dataclass(frozen=True, eq=False)
class Check:
    make: Callable[[Jobs], Job]
    #: Must be in the output.
    pattern: str
    #: What each of two different ports must have sent, at the least.
    packets: int


def check(name, make, *, pattern="", packets=0, marks=()):
    return pytest.param(Check(make, pattern, packets), id=name, marks=marks)


def conformance():
    for link in LINKS.values():
        names = list(rust_tests(link.transport))
        for name in names:
            yield check(
                f"{link}-{name.rpartition('::')[2]}",
                lambda jobs, link=link, name=name: jobs.rust(link, "--exact", name),
                pattern=r"\A(?!.*skipped).*ok\. 1 passed",
                packets=int(f"::{link.transport}::" in name),
            )
        if not link.lossy:
            prefix = f"conformance::{link.transport}"
            yield check(
                f"{link}-all_tests_are_listed",
                lambda jobs, link=link, prefix=prefix: jobs.rust(link, "--list", prefix),
                pattern=rf"\b{len(names)} tests",
            )


def c_case(link, source, name, *options, suffix="", how=Jobs.case, **rest):
    return check(
        f"{link}-{source.stem}-{name}{suffix}",
        lambda jobs: how(jobs, link, source, name, *options),
        **rest,
    )


def random_traffic():
    source = UCP / "tag_random.c"
    for link in LINKS.values():
        yield c_case(link, source, "both_directions", "rounds=3", packets=1000)
        # The receiver of any_source only acknowledges, more or less often.
        for name, packets in (("both_directions", 1000), ("any_source", 10)):
            yield c_case(link, source, name, "seed=2", suffix="-long", packets=packets, marks=SOAK)


def own_cases():
    for source in sorted(HERE.glob("*.c")):
        how = Jobs.rdmacm_case if source.stem == "rdmacm" else Jobs.case
        for name, labels in read_cases(source):
            marks = SOAK if "soak" in labels else []
            for link in (LINKS[label] for label in labels if label in LINKS):
                yield c_case(link, source, name, *link_options(labels), how=how, marks=marks)


def costs(jobs: Jobs) -> Job:
    """Counts on stock UCX, and then on rucx, which must be an optimised build."""
    case = (RC, HERE / "costs.c", "small_operations", "link=workers")
    stock = replace(jobs, library=Library.find("ucx")).case(*case, "library=ucx", "save=figures")
    own = jobs.case(*case, "rival=figures")
    script = " && ".join(shlex.join(map(str, job.command)) for job in (stock, own))
    # The queues have each library's usual lengths.
    env = {"UCX_TLS": "rc_v", "UCX_NET_DEVICES": jobs.fabric.ports[0], "UCX_MEM_EVENTS": "no"}
    if jobs.fabric.is_guest:
        env["UCX_IB_GID_INDEX"] = "1"
    return Job(["sh", "-c", script], env)


def with_ucx(jobs: Jobs, client: str) -> Job:
    """A client and a server on different libraries, each of which tries rdmacm first."""
    first, second = jobs.library, Library.find("ucx")
    if client == "ucx":
        first, second = second, first
    options = [f"library={first.name}", f"peer_library={second.prefix / 'lib'}"]
    job = replace(jobs, library=first).rdmacm_case(
        RC, UCP / "ucx_peer.c", "server_decides", *options
    )
    defaults = ("UCX_TLS", "UCX_NET_DEVICES", "UCX_SOCKADDR_TLS_PRIORITY")
    env = {name: value for name, value in job.env.items() if name not in defaults}
    return replace(job, env=env | {"UCX_MEM_EVENTS": "no", "UCX_LOG_LEVEL": "diag"})


def device_atomics(jobs: Jobs) -> Job:
    job = jobs.case(RC, UCP / "atomic.c", "every_operation")
    return replace(job, env={**job.env, "UCX_ATOMIC_MODE": "device"})


def yama(jobs: Jobs, admitted: str, env: dict[str, str]) -> Job:
    """It needs no adapter, but the guest's kernel has Yama, and this shares its boot."""
    job = jobs.case(RC, HERE.parent / "faults/yama.c", "yama", f"admitted={admitted}")
    return replace(job, env={"UCX_TLS": "sm,self", **env})


def listeners():
    """Those of TCP, with rdmacm in its place."""
    source = UCP / "listener.c"
    for name, labels in read_cases(source):
        if "client" not in labels and name != "addresses_ipv6":
            yield c_case(UD, source, name, suffix="-rdmacm", how=Jobs.rdmacm_case)
    options = ["link=client_tcp", "rounds=1"]
    source = UCP / "tag_random.c"
    yield c_case(RC, source, "both_directions", *options, suffix="-rdmacm", how=Jobs.rdmacm_case)


#: Its timers wake the service thread every 10 ms, and it takes a stopped peer for a dead one.
NOT_ON_UD = {
    "the_service_thread_sleeps_unless_something_is_asked",
    "sends_wait_for_a_peer_that_is_stopped_while_connecting",
}


def on_a_slow_link(jobs: Jobs, *case) -> Job:
    if not jobs.fabric.is_guest:
        pytest.skip("only the guest's link is known to be slow")
    return jobs.case(*case)


def ucp_cases():
    """Every case that runs over TCP."""
    for source in sorted(UCP.glob("*.c")):
        for name, labels in read_cases(source):
            if "tcp" in labels and name not in NOT_ON_RDMA and source.stem != "tag_random":
                marks = [] if name == WHILE_AWAY[0] else SOAK
                links = [RC] if name in NOT_ON_UD else [RC, UD]
                how = on_a_slow_link if name in ON_SLOW_LINKS else Jobs.case
                yield from (c_case(link, source, name, marks=marks, how=how) for link in links)


#: To the library these are standard sends again, so only the long tests have them.
SEND_MODES = ["ready_sends", "buffered_sends", "persistent_requests", "freed_send_requests"]


def mpi_jobs():
    for mpi in (OPENMPI5, MPICH5):
        for link, program, marks in (
            (RC, "point_to_point", []),
            (RC, "one_sided", []),
            (UD, "point_to_point", []),
            (RC, "collectives", SOAK),
            (UD, "one_sided", SOAK),
            (LOSSY_UD, "point_to_point", SOAK),
        ):
            skipped = [] if marks else SEND_MODES
            yield check(
                f"{link}-{mpi}-{program}",
                lambda jobs, a=(link, mpi, MPI / f"{program}.c", *skipped): jobs.mpi(*a),
                pattern="passed on 2 ranks",
                packets=500,
                marks=[*marks, pytest.mark.client],
            )


UCT_CASES = {
    "am": ["copied_messages", "pending_requests_keep_their_order", "a_message_ends_a_sleep"],
    "rma": ["atomics", "registered_memory", "one_completion_counts_many_and_a_fence_orders_them"],
    "tag": ["rendezvous"],
}


def uct_cases():
    """The C interface of UCT. Both interfaces are on the first port."""
    for topic, names in UCT_CASES.items():
        source = HERE.parent / f"uct/{topic}.c"
        for link in (RC, UD):
            for name in names:
                yield check(
                    f"{link}-uct-{topic}-{name}",
                    lambda jobs, link=link, case=(source, name): jobs.case(
                        link, *case, f"link={link}_verbs", f"device={jobs.fabric.ports[0]}"
                    ),
                    marks=SOAK,
                )


CHECKS = [
    *conformance(),
    *random_traffic(),
    *own_cases(),
    *listeners(),
    *ucp_cases(),
    *mpi_jobs(),
    *uct_cases(),
    check("rc-costs", costs, pattern="rucx: get"),
    check("rc-device_atomics", device_atomics),
    check("rdmacm-client_on_ucx", lambda jobs: with_ucx(jobs, "ucx"), pattern="rdmacm"),
    check("rdmacm-server_on_ucx", lambda jobs: with_ucx(jobs, "rucx"), pattern="called by TCP"),
    check("yama-job", lambda jobs: yama(jobs, "job", {})),
    check("yama-all", lambda jobs: yama(jobs, "all", {"RUCX_ALLOW_PTRACE": "all"})),
    check("yama-nobody", lambda jobs: yama(jobs, "nobody", {"RUCX_ALLOW_PTRACE": "n"})),
]


@pytest.fixture(scope="module")
def fabric(pytestconfig):
    def pair(option):
        words = (pytestconfig.getoption(option) or "").split(",")
        return (words[0], words[-1]) if words[0] else None

    ports = pair("rdma_ports")
    return Fabric(ports, pair("rdma_addresses")) if ports else SOFT_ROCE


@pytest.fixture(scope="module")
def results(request, fabric, compile_c, tmp_path_factory):
    """Runs the selected checks. Gives each one's job and outcome, or why it has none."""
    selected = [item for item in request.session.items if item.module is request.module]
    maker, jobs, found = Jobs(fabric, Library.find("rucx"), compile_c), {}, {}
    for check in (item.callspec.params["check"] for item in selected):
        try:
            jobs[check] = check.make(maker)
        except (pytest.skip.Exception, pytest.fail.Exception) as reason:
            found[check] = reason
    directory, shared = tmp_path_factory.mktemp("rdma"), tmp_path_factory.getbasetemp()
    outcomes = run_jobs(list(jobs.values()), fabric, directory, shared)
    return found | dict(zip(jobs, zip(jobs.values(), outcomes, strict=True), strict=True))


@pytest.mark.usefixtures("rucx")
@pytest.mark.parametrize("check", CHECKS)
def test_rdma(check, results, fabric):
    if isinstance(results[check], BaseException):
        raise results[check]
    job, outcome = results[check]
    print(outcome.report)
    if outcome.status == 77:
        pytest.skip(outcome.output.strip())
    outcome.assert_passed()
    assert re.search(check.pattern, outcome.output, re.DOTALL)
    # What a port sends to itself may pass no counter.
    if len(set(fabric.ports)) == 2:
        assert min(outcome.packets) >= check.packets
    if job.lossy and check.packets >= 500:
        assert outcome.dropped > 0
