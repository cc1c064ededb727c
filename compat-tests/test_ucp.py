"""The C tests of the UCP interface in ucp/: each case, over each of its links, on each library."""

from pathlib import Path

import pytest

from harness.cases import CaseRunner, cases

SOURCES = Path(__file__).with_name("ucp")


@pytest.fixture
def run_case(compile_c, net):
    return CaseRunner(SOURCES, compile_c, net)


@pytest.mark.parametrize(("topic", "case", "link"), list(cases(SOURCES)))
def test_case(library, run_case, topic, case, link):
    run_case(library, topic, case, *([f"link={link}"] if link else []))


@pytest.mark.parametrize(
    ("topic", "case"), [("tag", "expected"), ("rma", "contiguous"), ("stream", "datatypes")]
)
def test_rings_written_past_the_cache(rucx, run_case, topic, case):
    """By default that depends on which cores the ranks have."""
    run_case(rucx, topic, case, "link=shm", env={"UCX_NT_BUFFER_TRANSFER_MIN": "0"})


def test_address_of_stock_ucx_is_refused_by_name(stock, rucx, run_case):
    for transports in ("all", "tcp", "sm"):
        for version in ("v1", "v2"):
            env = {"UCX_TLS": transports, "UCX_ADDRESS_VERSION": version}
            run_case(stock, "bad_input", "save_address", "file=address", env=env)
            run_case(rucx, "bad_input", "stock_address", "file=address")


@pytest.fixture
def log_of(library, run_case):
    """The lines that the library logs while it carries one message."""

    def log(**settings):
        result = run_case(library, "settings", "print_route", env=settings)
        if library.is_rucx:
            assert result.stdout.count("\n") == 1, "rucx logs to stderr only"
        return [line for line in result.output.splitlines() if not line.startswith("route: ")]

    return log


@pytest.mark.parametrize(
    ("name", "value"), [("UCX_TLS", "tcp,rc"), ("UCX_NET_DEVICES", "lo,absent0")]
)
def test_absent_name_only_warns(log_of, name, value):
    (line,) = log_of(UCX_LOG_LEVEL="warn", **{name: value})
    assert "WARN" in line
    assert value.split(",")[1] in line
    assert log_of(UCX_LOG_LEVEL="error", **{name: value}) == []


def test_log_level(log_of):
    assert log_of(UCX_LOG_LEVEL="warn") == []
    info = log_of(UCX_LOG_LEVEL="INFO")
    assert any("INFO" in line for line in info)
    assert not any("DEBUG" in line for line in info)
    assert any("DEBUG" in line for line in log_of(UCX_LOG_LEVEL="debug"))
    assert any("ERROR" in line for line in log_of(UCX_LOG_LEVEL="error", UCX_TLS="rc"))
    assert log_of(UCX_LOG_LEVEL="fatal", UCX_TLS="rc") == []
