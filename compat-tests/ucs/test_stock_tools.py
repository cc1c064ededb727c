"""UCX's own ucx_info and UCC's ucc_info, with rucx preloaded."""

import re

import pytest

from harness import CLIENTS, require

pytestmark = pytest.mark.client


@pytest.fixture
def tool(rucx, net, loader_log):
    def output(name, *arguments, env=None):
        command = rucx.client_command(require(CLIENTS / "openmpi5/bin" / name), *arguments)
        result = net.run(command, env=loader_log.env | (env or {}))
        loader_log.assert_only(rucx)
        assert result.stderr == ""
        return result.stdout

    return output


@pytest.mark.parametrize(
    ("options", "patterns"),
    [
        ("-v", [r"Library version: 1\.22\.0", r"Library path: .*librucx"]),
        ("-d", ["Transport: self", "Transport: posix", r"Transport: tcp\n#\s+Device: lo\n"]),
        ("-c", ["^UCX_TLS=all$", "^UCX_TCP_KEEPIDLE=3s$", "^RUCX_TCP_STREAMS=4$"]),
        ("-f", [r"^# The transports to use.*\n(#.*\n)*UCX_TLS=all$", "^UCX_TCP_KEEPIDLE=3s$"]),
        ("-p -u t", ["UCP context", r"resource \d.* tcp/lo"]),
        ("-w -u t", ["UCP worker"]),
        ("-e -u t", ["UCP endpoint", "self"]),
        ("-e -u tar -P intra", ["UCP endpoint"]),
        ("-e -u t -A 127.0.0.1", ["UCP endpoint"]),
        ("-T", [r"^# \| +MB/s \|", r"^# \| +nsec \|"]),
    ],
)
def test_ucx_info(tool, options, patterns):
    output = tool("ucx_info", *options.split(), env={"UCX_TCP_KEEPIDLE": "3s"})
    for pattern in patterns:
        assert re.search(pattern, output, re.MULTILINE), f"no {pattern} in\n{output}"


def test_the_clock_of_ucxs_tools_has_the_rate_that_we_state(tool):
    # The tool times a sleep on two clocks. A preemption between its readings spoils one try.
    tries = (re.search(r"accuracy: ([\d.]+)", tool("ucx_info", "-s")) for _ in range(10))
    assert any(float(found[1]) > 99 for found in tries)


def test_ucc_info_lists_the_same_settings(tool, stock, net):
    env = {"UCC_TLS": "^self", "UCC_TL_UCP_LOG_LEVEL": "error", "UCC_TL_UCP_KN_RADIX": "3"}
    command = stock.client_command(require(CLIENTS / "openmpi5/bin/ucc_info"), "-c")
    expected = net.run(command, env=env).stdout
    assert "UCC_CL_BASIC_TLS=^self" in expected
    assert tool("ucc_info", "-c", env=env) == expected
