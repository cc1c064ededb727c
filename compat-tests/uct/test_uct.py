"""The C tests of the UCT interface: each case, over each of its transports, on each library."""

from pathlib import Path

import pytest

from harness.cases import CaseRunner, cases

SOURCES = Path(__file__).parent


@pytest.fixture
def run_case(compile_c, net):
    return CaseRunner(SOURCES, compile_c, net)


@pytest.mark.parametrize(("topic", "case", "link"), list(cases(SOURCES)))
def test_case(library, run_case, topic, case, link):
    run_case(library, topic, case, *([f"link={link}"] if link else []))


@pytest.mark.parametrize("link", ["self", "posix", "sysv", "cma", "tcp"])
def test_rucx_offers_all_that_ucx_does(stock, rucx, run_case, link):
    theirs, ours = (
        int(run_case(library, "domain", "attributes_agree_with_flags", f"link={link}").stdout[6:])
        for library in (stock, rucx)
    )
    assert f"{theirs & ~ours:#x}" == "0x0"


def test_cma_goes_on_with_messages_where_the_kernel_denies_it(rucx, run_case, compile_c, net):
    deny = compile_c.build(SOURCES.parent / "tool/deny_attach.c")
    case = [run_case.build("rma"), "registered_memory", "link=cma", "library=rucx"]
    (line,) = net.run(rucx.command(deny, "errno", *case, valgrind=False)).stderr.splitlines()
    assert "cross-memory attach (cma) is denied" in line
