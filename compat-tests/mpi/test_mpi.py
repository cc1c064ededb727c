"""Open MPI and MPICH pass checked programs, with their traffic going through the library."""

import re
import shlex
from pathlib import Path

import pytest

from harness import require
from harness.mpi import BROKEN, MPICH4, MPICH5, MPIS, OPENMPI4, OPENMPI5, Launcher
from harness.traffic import TCP, TRANSPORTS

pytestmark = pytest.mark.client
PROGRAMS = Path(__file__).with_name("programs")

BROKEN_ON_STOCK = {
    # An any-source receive hangs if its callback runs inside ucp_tag_recv_nbx.
    MPICH5: ["any_source_keeps_order"],
}


@pytest.fixture(params=MPIS, ids=str)
def launcher(request, library, compile_c):
    return Launcher(request.param, library, compile_c)


def run_checked(launcher, net, ranks, name, **options):
    program = launcher.build(PROGRAMS / f"{name}.c")
    skipped = BROKEN.get(launcher.mpi, [])
    if not launcher.library.is_rucx:
        skipped = skipped + BROKEN_ON_STOCK.get(launcher.mpi, [])
    result = launcher.run(net, ranks, [program, *skipped], **options)
    assert f"passed on {ranks} ranks" in result.stdout
    return result


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("transport", TRANSPORTS, ids=str)
@pytest.mark.parametrize("program", ["point_to_point", "collectives", "one_sided"])
def test_one_host(launcher, net, program, transport, ranks):
    if (launcher.mpi, launcher.library.name, transport, ranks) == (MPICH4, "ucx", TCP, 5):
        pytest.skip("closing an endpoint may wait for a peer that is in MPI_Finalize's barrier")
    run_checked(launcher, net, ranks, program, env=transport.env)
    transport.assert_carried_payload(net)


@pytest.mark.parametrize("transport", TRANSPORTS, ids=str)
def test_threads(launcher, net, transport):
    run_checked(launcher, net, 2, "threads", env=transport.env, threads=4)
    transport.assert_carried_payload(net)


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("transport", TRANSPORTS, ids=str)
def test_ucc(library, compile_c, net, transport, ranks):
    env = {"OMPI_MCA_coll_ucc_enable": 1, "OMPI_MCA_coll_ucc_priority": 100}
    env |= {"UCC_COLL_TRACE": "info", **transport.env}
    launcher = Launcher(OPENMPI5, library, compile_c)
    trace = run_checked(launcher, net, ranks, "collectives", env=env).output
    # UCC names each collective that it starts, and the layer that carries it.
    started = set(re.findall(r"coll_init: (\w+).*TL_UCP", trace))
    assert started >= {"Barrier", "Bcast", "Allreduce", "Allgather", "Alltoall"}
    transport.assert_carried_payload(net)


@pytest.mark.parametrize("program", ["point_to_point", "one_sided"])
def test_two_hosts(launcher, net_pair, tmp_path, program):
    """The launcher reaches the second namespace as it would another machine."""
    here, there = net_pair
    # Like ssh, it takes options, a host and a command, and passes on no environment.
    home = shlex.quote(str(tmp_path))
    remote_shell = tmp_path / "remote-shell"
    remote_shell.write_text(f"""#!/bin/sh
        while [ "$1" != {there.address} ]; do shift; done; shift
        exec nsenter --target={there.pid} --net --mount unshare --uts \\
            env -i PATH=/usr/bin:/bin HOME={home} TMPDIR={home} \\
            sh -c "hostname there && $*"
    """)
    remote_shell.chmod(0o755)
    hosts = f"{here.address},{there.address}"
    if launcher.mpi.is_open_mpi:
        options = ["--host", hosts, "--mca", "plm_rsh_agent", remote_shell]
    else:
        options = ["-hosts", hosts, "-iface", here.device]
        options += ["-launcher", "rsh", "-launcher-exec", remote_shell]

    run_checked(launcher, here, 2, program, env=TCP.env, options=options)
    for side in net_pair:
        TCP.assert_carried_payload(side, side.device)


@pytest.mark.parametrize("transport", TRANSPORTS, ids=str)
def test_hpcc(library, compile_c, net, loader_log, tmp_path, transport):
    # The packaged input, with its 2 x 2 grid of ranks cut to 1 x 2.
    lines = require("/usr/share/doc/hpcc/examples/_hpccinf.txt").read_text().splitlines()
    lines = ["1 Ps" if line.endswith(" Ps") else line for line in lines]
    (tmp_path / "hpccinf.txt").write_text("\n".join(lines) + "\n")

    launcher = Launcher(OPENMPI4, library, compile_c)
    launcher.run(net, 2, [require("/usr/bin/hpcc")], env=transport.env | loader_log.env)
    report = (tmp_path / "hpccoutf.txt").read_text().splitlines()
    assert {"Success=1", "CommWorldProcs=2", "MPIRandomAccess_Errors=0"} <= set(report)
    loader_log.assert_only(library)
    transport.assert_carried_payload(net)
