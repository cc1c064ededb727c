"""Networks that mislead, translate, reset and swallow."""

import socket

import pytest

from faults.plugin import KIB, MIB, Outcome, each_lane
from harness import connect

pytest_plugins = ["faults.plugin"]

each_error_mode = pytest.mark.parametrize(
    "error_mode", [0, 1], ids=["no_error_mode", "peer_error_mode"]
)


@pytest.fixture
def peer_host(new_host, host):
    return new_host()


def ip(host, *lines):
    batch = host.cwd / "ip.batch"
    batch.write_text("\n".join(lines) + "\n")
    host.configure("ip", "-batch", str(batch))


def nft(host, chain, rule, name="first"):
    host.configure("nft", f"table inet faults {{ chain {name} {{ type {chain}; {rule}; }}; }}")


def dangling_link(name):
    """The `ip` commands for a device that is up, with a carrier, and has nobody at its far end."""
    return [
        f"link add name {name} type veth peer name {name}-far",
        f"link set dev {name} up",
        f"link set dev {name}-far up",
    ]


def talk(scenarios, peer_host, case="pair", **options):
    # The deadline is far below the kernel's own for an address that never answers.
    outcome = scenarios.run(case, peer_host=peer_host.pid, deadline=10, valgrind=False, **options)
    assert outcome.lanes == {"tcp"}
    return outcome


@each_error_mode
def test_both_hosts_own_the_same_bridge_address(scenarios, host, peer_host, error_mode):
    for side in (host, peer_host):
        ip(
            side,
            "link add name docker0 type bridge",
            *dangling_link("port"),
            "link set dev port master docker0",
            "address add 172.17.0.1/16 dev docker0",
            "link set dev docker0 up",
        )
    connect(host, peer_host)
    talk(scenarios, peer_host, error_mode=error_mode)


@each_error_mode
def test_the_likeliest_interface_leads_nowhere(scenarios, host, peer_host, error_mode):
    for side, own, other in ((host, 1, 2), (peer_host, 2, 1)):
        ip(
            side,
            *dangling_link("eth0"),
            f"address add 10.1.0.{own}/24 dev eth0",
            # With the neighbour known, packets vanish instead of failing to resolve.
            f"neighbour add 10.1.0.{other} lladdr 02:00:00:00:00:0{other} dev eth0",
            f"route add default via 10.1.0.{other}",
        )
    connect(host, peer_host)
    talk(scenarios, peer_host, error_mode=error_mode)


def test_ipv6_only(scenarios, host, peer_host):
    connect(host, peer_host)
    for side in (host, peer_host):
        ip(side, f"address del {side.address}/24 dev veth0", "address del 127.0.0.1/8 dev lo")
    talk(scenarios, peer_host)


@pytest.mark.parametrize("case", ["client_of_listener", "client_of_worker"])
def test_a_client_behind_nat(scenarios, host, peer_host, new_host, case):
    router = new_host()
    connect(host, router, link=0)
    connect(peer_host, router, link=1)
    ip(host, "route add default via 10.77.0.2")
    router.configure("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
    nft(router, "nat hook postrouting priority srcnat", 'oifname "veth1" masquerade')
    talk(scenarios, peer_host, case, server=peer_host.address)


@pytest.mark.parametrize("addresses_each", [1, 3], ids=["all_fit", "too_many"])
def test_300_interfaces(scenarios, host, peer_host, slack, addresses_each):
    for side, subnet in ((host, 100), (peer_host, 200)):
        lines = []
        for n in range(150):
            lines += dangling_link(f"pod{n}")
            for block in range(subnet, subnet + 2 * addresses_each, 2):
                lines += [f"address add 10.{block}.{n}.1/24 dev pod{n}"]
                lines += [f"address add 10.{block + 1}.{n}.1/24 dev pod{n}-far"]
        ip(side, *lines)
    # The one that works comes last, and no default route points at it.
    connect(host, peer_host)
    outcome = talk(scenarios, peer_host)
    assert outcome["startup_ms"] < 100 * slack
    assert outcome["address_bytes"] <= 1024
    assert any("has room for" in line for line in outcome.log) == (addresses_each > 1)


def route_by_source_only(host, peer_host, router):
    for link, side in enumerate((host, peer_host)):
        connect(side, router, link=link)
        ip(
            side,
            f"route add default via 10.77.{link}.2 table 100",
            f"rule add from {side.address} table 100",
        )
    router.configure("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")


@pytest.mark.parametrize("case", ["pair", "client_of_listener"])
@pytest.mark.parametrize("decoy", [0, 1], ids=["alone", "beside_another_interface"])
def test_hosts_that_only_policy_routes_join(scenarios, host, peer_host, new_host, case, decoy):
    for number, side in enumerate((host, peer_host) if decoy else ()):
        ip(side, *dangling_link("eth0"), f"address add 10.{number}.0.1/24 dev eth0")
    route_by_source_only(host, peer_host, new_host())
    talk(scenarios, peer_host, case, server=peer_host.address)


def two_links_in_one_subnet(host, peer_host):
    for link in range(2):
        connect(host, peer_host, link=link)
        for number, side in enumerate((host, peer_host), start=1):
            address = f"10.3.0.{number}{link}"
            ip(
                side,
                f"address flush dev veth{link}",
                f"address add {address}/24 dev veth{link}",
                f"route add 10.3.0.0/24 dev veth{link} table 10{link}",
                f"rule add from {address} table 10{link}",
            )


@pytest.mark.parametrize("case", ["pair", "client_of_listener"])
def test_an_adapter_that_is_left_out_carries_nothing(scenarios, host, peer_host, case):
    two_links_in_one_subnet(host, peer_host)
    talk(scenarios, peer_host, case, server="10.3.0.21", env={"UCX_NET_DEVICES": "veth1"})
    for side in (host, peer_host):
        assert side.bytes_sent("veth0") < 16 * KIB
        assert side.bytes_sent("veth1") > MIB


@pytest.mark.parametrize(("binds", "device"), [("y", "veth1"), ("n", "veth0")])
def test_binding_the_source_can_be_forced_or_refused(scenarios, host, peer_host, binds, device):
    two_links_in_one_subnet(host, peer_host)
    env = {"UCX_NET_DEVICES": "veth1", "UCX_TCP_EP_BIND_SRC_ADDR": binds}
    talk(scenarios, peer_host, "client_of_listener", server="10.3.0.21", env=env)
    assert host.bytes_sent(device) > MIB


def test_two_adapters_in_one_subnet_share_large_messages(scenarios, host, peer_host):
    two_links_in_one_subnet(host, peer_host)
    talk(scenarios, peer_host, rounds=4)
    for side in (host, peer_host):
        assert min(side.bytes_sent("veth0"), side.bytes_sent("veth1")) > MIB


@each_lane
def test_dials_that_cross_do_not_wait_for_each_other(scenarios, lane, slack):
    assert scenarios.run("reconnecting", lane=lane, valgrind=False)["round_ms"] < 0.75 * slack


def test_foreign_listeners_are_given_up_and_stopped_ones_are_awaited(scenarios, slack):
    outcome = scenarios.run("silent_listeners", lane="tcp", valgrind=False)
    assert sum("no listener of this version of rucx" in line for line in outcome.log) == 2
    assert outcome["report_ms"] < 4900 + 100 * slack


def sever(scenarios, host, peer_host, rule, **options):
    connect(host, peer_host)
    process = scenarios.start("severed", peer_host=peer_host.pid, valgrind=False, **options)
    process.expect("^connected")
    nft(peer_host, "filter hook input priority filter", rule)
    # A peer that is still heard repeating its last segment has not fallen silent.
    if rule.endswith("drop"):
        nft(peer_host, "filter hook output priority filter", rule, "second")
    process.send("")
    outcome = Outcome(process.wait())
    assert outcome.lanes == {"tcp"}
    return outcome["report_ms"]


def test_a_reset_is_reported_at_once(scenarios, host, peer_host, slack):
    rule = "meta l4proto tcp reject with tcp reset"
    assert sever(scenarios, host, peer_host, rule, sending=1) < 100 * slack


@pytest.mark.parametrize("sending", [0, 1], ids=["idle", "sending"])
def test_a_black_hole_is_reported_in_the_keepalive_time(scenarios, host, peer_host, sending, slack):
    keepalive = {"UCX_TCP_KEEPIDLE": "1s", "UCX_TCP_KEEPINTVL": "1s", "UCX_TCP_KEEPCNT": 2}
    rule = "meta l4proto tcp drop"
    report_ms = sever(scenarios, host, peer_host, rule, sending=sending, env=keepalive)
    # The kernel's timers are coarse, and the first retransmission starts its clock.
    assert report_ms < 3400 + 100 * slack


def assert_explained(outcome):
    (line,) = [line for line in outcome.log if "WARN" not in line]
    assert "cannot reach" in line
    assert outcome.values("peer_pid")[0] in line or socket.gethostname() in line
    assert "posix" in line
    assert "tcp" in line
    assert "UCX_" in line
    return line


def test_a_peer_beyond_the_only_loopback_device_is_explained(scenarios, peer_host):
    ip(peer_host, *dangling_link("eth0"), "address add 10.1.0.2/24 dev eth0")
    outcome = scenarios.run("unreachable", peer_host=peer_host.pid, valgrind=False)
    assert "loopback" in assert_explained(outcome)


def test_a_peer_with_no_route_to_it_is_explained(scenarios, host, peer_host):
    ip(host, *dangling_link("eth0"), "address add 10.2.0.1/24 dev eth0")
    ip(peer_host, *dangling_link("eth0"), "address add 10.1.0.2/24 dev eth0")
    outcome = scenarios.run("unreachable", peer_host=peer_host.pid, valgrind=False)
    assert "10.1.0.2" in assert_explained(outcome)


def test_a_peer_with_no_transport_in_common_is_explained(scenarios):
    outcome = scenarios.run("unreachable", peer_tls="tcp", env={"UCX_TLS": "posix"})
    assert "UCX_TLS" in assert_explained(outcome)
