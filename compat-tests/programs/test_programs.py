"""Whole programs from a seeded generator. `run` beside this file repeats and shrinks a failure."""

from collections import Counter
from dataclasses import replace

import pytest

from harness import Library
from programs.oracle import ON_DOUBLE, Oracle, build, prepare
from programs.shrink import shrink

SOAK = pytest.mark.soak
#: More failures than these would only take time, since each may be a hang.
MOST_FAILURES = 4


@pytest.fixture
def oracle(compile_c, net, rucx):
    return Oracle(build(compile_c), net, rucx)


@pytest.fixture
def stock_oracle(compile_c, net, stock):
    prepare(compile_c, net, "shm")
    return Oracle(build(compile_c), net, stock, patience=2)


@pytest.mark.parametrize(
    ("transport", "count"),
    [
        *((transport, 200) for transport in ("shm", "tcp")),
        *((transport, 20) for transport in ON_DOUBLE),
        *(pytest.param(transport, 5000, marks=SOAK) for transport in ("shm", "tcp")),
        *(pytest.param(transport, 200, marks=SOAK) for transport in ON_DOUBLE),
    ],
)
def test_seeds(compile_c, oracle, transport, count):
    prepare(compile_c, oracle.net, transport)
    failures, passed = [], Counter()
    for outcome, failed in oracle.run_seeds(transport, range(1, count + 1)):
        passed[outcome.grade] += outcome.ok
        failures += [outcome] if failed else []
        if len(failures) == MOST_FAILURES:
            break
    print(dict(passed))
    assert not failures, f"these seeds fail over {transport}:\n" + "\n".join(map(str, failures))
    assert passed.total() > count * 0.8


def test_seeds_with_too_few_seats_on_rc(compile_c, oracle):
    prepare(compile_c, oracle.net, "ud")
    oracle = replace(oracle, env={"UCX_TLS": "rc,ud", "UCX_RC_MAX_NUM_EPS": "2"})
    assert not [str(outcome) for outcome, failed in oracle.run_seeds("ud", range(1, 21)) if failed]


@pytest.mark.parametrize("peer", ["ucx", "ucx13"])
@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=SOAK)])
def test_ranks_on_both_libraries(compile_c, oracle, peer, count):
    """Such a job must pass all that a job on that UCX alone passes."""
    prepare(compile_c, oracle.net, "tcp")
    outcomes = list(replace(oracle, peer=Library.find(peer)).run_seeds("tcp", range(1, count + 1)))
    failures = [outcome for outcome, failed in outcomes if failed]
    assert not failures, "these seeds fail:\n" + "\n".join(map(str, failures))
    assert sum(outcome.ok for outcome, _ in outcomes) > count / 3


#: The first rank's sends are batched, and it hears of them only when the second has gone.
PEER_LEAVES_FIRST = """\
job ranks=2 transport=tcp
0 connect peer=1
1 recv op1 peer=0 tag=278 size=8
0 send op2 peer=1 tag=278 size=8
0 wait op2
1 wait op1
1 recv op3 peer=0 tag=279 size=8 count=3
0 send op4 peer=1 tag=279 size=8 count=3
1 wait op3
1 exit
0 nap peer=1
0 wait op4
"""
QUICK_EXIT = (
    "job ranks=2 transport=tcp\n0 connect peer=1\n0 send op1 peer=1 tag=257 size=8\n0 exit\n"
)


@pytest.mark.parametrize("script", [PEER_LEAVES_FIRST, QUICK_EXIT], ids=["peer", "own"])
@pytest.mark.parametrize("peer", ["ucx", "ucx13"])
def test_a_rank_exits_beside_ucx(compile_c, oracle, peer, script):
    prepare(compile_c, oracle.net, "tcp")
    for _ in range(10):
        outcome = replace(oracle, peer=Library.find(peer)).run(script)
        assert outcome.ok, outcome


#: Now and then the dials cross, and each rank sends on a link of its own.
CROSSED_DIALS = """\
job ranks=2 transport={}
0 start wakeup
1 nap peer=0
1 connect peer=0
1 write op1 peer=0 size=1024 count=2 freed
0 connect peer=1
0 write op2 peer=1 size=1023 freed
0 write op3 peer=1 size=580080 count=3 generic
0 flush peer=1
0 await peer=1
0 read op4 peer=1 size=1024 count=2
0 wait op4
1 read op5 peer=0 size=1023
1 wait op5
0 wait op3
1 read op6 peer=0 size=580080 count=3
1 wait op6
0 flush peer=any
0 close peer=1
0 exit
"""


@pytest.mark.parametrize("transport", ["shm", "tcp", "rc", "ud"])
def test_a_stream_outlasts_the_link_that_does_not_carry_it(compile_c, oracle, transport):
    prepare(compile_c, oracle.net, transport)
    for _ in range(30 if transport in ON_DOUBLE else 100):
        outcome = oracle.run(CROSSED_DIALS.format(transport))
        assert outcome.ok, outcome


@SOAK
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_common_scripts_end_well_on_ucx(stock_oracle, transport):
    """This checks the generator. A few scripts meet faults of UCX that the rules cannot foresee."""
    seeds = [n for n in range(1, 301) if stock_oracle.script(transport, n).startswith("# common")]
    failures = [outcome for outcome, failed in stock_oracle.run_seeds(transport, seeds) if failed]
    assert len(seeds) > 50
    assert len(failures) <= len(seeds) // 20, "\n".join(map(str, failures))


def test_a_printed_script_reads_back_the_same(oracle):
    scripts = [oracle.script("shm", seed) for seed in range(1, 21)]
    assert [oracle.repair(script) for script in scripts] == scripts
    assert oracle.script("shm", 1) == scripts[0]
    assert len(set(scripts)) == len(scripts)


SEND = "job ranks=2 transport=shm\n0 connect peer=1\n0 send op1 peer=1 size=65536"
SEND_TO_ABSENT = SEND.replace("0 send", "1 leave\n0 await peer=1\n0 send")


@pytest.mark.parametrize(
    ("script", "grade", "refused"),
    [
        (f"{SEND}\n0 wait op1", "common", "0 wait op1"),
        (f"{SEND} fast\n0 wait op1", "common", None),
        (f"{SEND} fast\n0 wait op1\n1 leave", "common", "1 leave"),
        (f"{SEND} fast\n1 leave\n0 wait op1", "common", "0 wait op1"),
        (f"{SEND_TO_ABSENT} fast\n0 wait op1", "daring", None),
        (f"{SEND} fast\n0 wait op1\n0 exit", "common", "0 exit"),
        (f"{SEND} fast\n0 wait op1\n0 flush peer=1\n0 exit", "common", None),
        (f"{SEND} fast\n0 wait op1\n0 destroy", "promised", None),
    ],
)
def test_the_rules_grade_a_script(oracle, script, grade, refused):
    kept = [line for line in script.splitlines() if line != refused]
    assert oracle.repair(script + "\n").splitlines() == [f"# {grade}", *kept]


def test_a_failure_shrinks(stock_oracle):
    """UCX cannot cancel a large send, which makes a failure that will stay."""
    script = """job ranks=3 transport=shm
        1 connect peer=0
        1 am op1 peer=0 size=100 count=3 keep
        2 connect peer=0
        2 send op2 peer=0 tag=300 size=1000000 iov
        2 cancel op2
        0 take op1
        2 wait op2
        0 expect op1
    """
    short, failure = shrink(stock_oracle, script, tries=1)
    assert failure.symptom == "hang in wait of send"
    assert [line.split()[1] for line in short.splitlines()[1:]] == [
        *("ranks=2", "connect", "send", "cancel", "wait")
    ]
