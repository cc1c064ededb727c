"""Damaged addresses and keys, keys used beyond their rights, and strangers on the ports."""

import pytest

from faults.plugin import MIB, each_lane

pytest_plugins = ["faults.plugin"]

each_memory = pytest.mark.parametrize("allocated", [0, 1], ids=["registered", "allocated"])


def test_every_damaged_address_is_refused_with_a_line(scenarios):
    outcome = scenarios.run("addresses")
    assert len(outcome.log) == outcome["refused"] > 100


@each_memory
def test_every_damaged_key_is_refused_with_a_line(scenarios, allocated):
    outcome = scenarios.run("keys", allocated=allocated)
    assert len(outcome.log) == outcome["refused"] > 100


@each_lane
@each_memory
@pytest.mark.parametrize("case", ["out_of_range", "read_only", "write_only"])
def test_access_beyond_a_key_fails_and_changes_nothing(scenarios, lane, allocated, case):
    scenarios.run(case, lane=lane, allocated=allocated)


# Local peers reach allocated memory by loads and stores, which no target can check.
@pytest.mark.parametrize(("lane", "allocated"), [("posix", 0), ("tcp", 0), ("tcp", 1)])
@pytest.mark.parametrize("remapped", [0, 1], ids=["unmapped", "remapped"])
def test_access_after_unmap_fails_and_changes_nothing(scenarios, lane, allocated, remapped):
    scenarios.run("after_unmap", lane=lane, allocated=allocated, remapped=remapped)


@pytest.mark.parametrize("kind", ["noise", "http", "silence"])
def test_strangers_are_dropped_while_real_traffic_goes_on(scenarios, kind):
    outcome = scenarios.run("strangers", kind=kind, valgrind=False)
    assert outcome["unix_sockets"] >= 1
    assert outcome["tcp_sockets"] >= 2
    assert outcome["peak_bytes"] < 2 * MIB
    assert outcome["grown_bytes"] < 2 * MIB
    assert outcome["grown_descriptors"] <= 0


def test_a_wrong_or_replayed_handshake_is_refused_and_the_secret_never_travels(scenarios, host):
    # The mark and the port are strangers.c's. Its relay speaks IPv4 only.
    rule = "meta l4proto tcp meta mark != 1 redirect to :7000"
    host.configure("ip", "address", "flush", "dev", "lo", "to", "::1")
    chain = f"type nat hook output priority -100; {rule};"
    host.configure("nft", f"table inet faults {{ chain only {{ {chain} }}; }}")
    outcome = scenarios.run("wrong_secret", lane="tcp")
    assert outcome["proof_bytes"] >= 8
    # The worker's public id travels. Its secret of 16 bytes would add 9 windows of 8.
    assert outcome["address_windows"] < 9
