"""UCXX, Dask and NIXL, as PyPI ships them. Their stock UCX is the one in their wheels."""

import filecmp
import shutil
from pathlib import Path

import pytest

from harness import CLIENTS, require, run
from harness.traffic import TCP, TRANSPORTS

pytestmark = pytest.mark.client
PROGRAMS = Path(__file__).with_name("programs")
VENV = CLIENTS / "python-venv"
TIMEOUT = 120


@pytest.fixture(params=TRANSPORTS, ids=str)
def transport(request):
    return request.param


@pytest.fixture
def start(library, net, loader_log, transport):
    """Starts one of the programs."""

    def start(name, *arguments, **env):
        python = require(VENV / "bin/python")
        command = library.client_command(python, PROGRAMS / name, *arguments, forced=False)
        return net.start(command, env={"UCXPY_IFNAME": "lo"} | env | transport.env | loader_log.env)

    return start


@pytest.fixture
def assert_route(library, net, loader_log, transport):
    """Asserts which library and which transport carried the data."""

    # UCXX asks for peer error handling, for which stock UCX gives up shared memory.
    def check(on_stock=TCP):
        loader_log.assert_only(library)
        (transport if library.is_rucx else on_stock).assert_carried_payload(net)

    return check


@pytest.mark.parametrize(
    ("mode", "progress"),
    [("tag", "thread"), ("tag", "blocking"), ("stream", "thread"), ("am", "thread-polling")],
)
def test_ucxx_echo(start, assert_route, mode, progress):
    server = start("ucxx_echo.py", mode, UCXPY_PROGRESS_MODE=progress)
    port = server.expect(r"^port (\d+)", TIMEOUT)[1]
    client = start("ucxx_echo.py", mode, port, UCXPY_PROGRESS_MODE=progress)
    assert "all echoed" in client.wait(TIMEOUT).stdout
    assert "the client closed" in server.wait().stdout
    assert_route()


def test_dask_cluster(start, assert_route):
    assert "all computed" in start("dask_cluster.py").wait(TIMEOUT).stdout
    assert_route()


@pytest.fixture
def nixl_site(library, tmp_path):
    """A private copy of NIXL's wheel, adopted for rucx, and restored afterwards."""
    installed = next(require(VENV / "lib").glob("python*/site-packages"))
    site = tmp_path / "site"
    for directory in installed.glob("*nixl*"):
        shutil.copytree(directory, site / directory.name)

    def wheel(action):
        if library.is_rucx:
            command = [library.prefix / "bin/rucx", "wheel", action, "nixl-cu12"]
            run([*command, "--python", VENV / "bin/python"], env={"PYTHONPATH": site})

    wheel("adopt")
    yield site
    wheel("restore")
    libraries = filecmp.dircmp(installed / "nixl_cu12.libs", site / "nixl_cu12.libs")
    assert libraries.left_list == libraries.right_list
    assert not libraries.diff_files
    shutil.rmtree(site)


@pytest.mark.parametrize("progress", ["thread", "polling"])
def test_nixl(library, nixl_site, start, assert_route, transport, progress):
    # The verbs plug-in of the wheel's UCX brings a libnl that crashes at exit.
    env = {} if library.is_rucx else {"UCX_MODULES": "cma"}
    result = start("nixl_transfer.py", progress, PYTHONPATH=nixl_site, **env).wait(TIMEOUT)
    assert "all transferred" in result.stdout
    assert_route(on_stock=transport)


@pytest.mark.rucx_only("its peer runs on UCX")
@pytest.mark.parametrize("on_rucx", ["initiator", "target"])
def test_nixl_with_a_ucx_peer(library, nixl_site, net, on_rucx):
    sites = [nixl_site, next((VENV / "lib").glob("python*/site-packages"))]
    own, peer = sites if on_rucx == "initiator" else sites[::-1]
    env = {"PYTHONPATH": own, "RUCX_UCX_PEERS": "y", "UCX_MODULES": "cma"}
    command = [VENV / "bin/python", PROGRAMS / "nixl_transfer.py", "polling", peer]
    output = net.run(command, env=env, timeout=TIMEOUT).stdout
    assert "all transferred" in output
    assert f"{on_rucx} runs on rucx" in output
    assert "runs on UCX" in output


def test_dask_workers_are_replaced_one_by_one(rucx, stock, net):
    """The wheel has an older UCX than 1.22, and refuses 1.13."""
    env = {"RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY": "true", "LD_LIBRARY_PATH": stock.prefix / "lib"}
    launcher = [rucx.prefix / "bin/rucx", "run", "--"]
    command = [require(VENV / "bin/python"), PROGRAMS / "dask_upgrade.py", *launcher]
    net.start(command, env=env | {"UCXPY_IFNAME": "lo"}).expect("all computed", TIMEOUT)
