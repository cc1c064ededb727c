"""`rucx run` and `rucx --version`."""

import os
import shutil
import signal
import sys

import pytest

from harness import CLIENTS, Process, require, run

# Stands in for ssh: the same machine under another name, with a login's bare environment.
SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec unshare --uts env -i PATH="$PATH" HOME="$HOME" sh -c "hostname $host; $*"
"""
REPORT = """#!/bin/sh
echo $(hostname) $MINE $OMPI_MCA_pml $(grep -om1 '/.*/libucp' /proc/$$/maps)
"""


def environment(*command, **variables):
    lines = run([*command, "env", "-0"], env=variables).stdout.split("\0")
    return dict(line.split("=", 1) for line in lines if line)


def test_version_names_the_interface_of_the_library(tool, rucx):
    ask = "import ctypes, sys; f = ctypes.CDLL(sys.argv[1]).ucp_get_version_string;"
    ask += "f.restype = ctypes.c_char_p; print(f().decode())"
    version = run([sys.executable, "-c", ask, rucx.prefix / "lib/libucp.so.0"]).stdout.strip()
    assert f"(UCX {version} " in run([tool, "--version"]).stdout


def test_the_users_variables_survive(tool, rucx):
    mine = {"OMPI_MCA_pml": "ob1", "MPICH_NO_LOCAL": "0"}
    seen = environment(tool, "run", LD_PRELOAD="libm.so.6", LD_LIBRARY_PATH="/mine", **mine)
    lib = rucx.prefix / "lib"
    assert seen["LD_PRELOAD"].split(":") == ["libm.so.6", *(f"{lib}/libuc{c}.so.0" for c in "ptsm")]
    assert seen["LD_LIBRARY_PATH"] == f"{lib}:/mine"
    assert seen.items() >= mine.items()
    assert "MPIR_CVAR_NOLOCAL" not in seen
    assert seen["OMPI_MCA_spml"] == "ucx"


def test_nesting_changes_nothing(tool, rucx):
    once = environment(tool, "run", "--", LD_LIBRARY_PATH="")
    assert once["LD_LIBRARY_PATH"] == str(rucx.prefix / "lib")
    assert environment(tool, "run", "--", tool, "run", "--") == once


def test_the_command_takes_over_the_process(tool):
    script = 'echo "$$ $1"; read line; exit 42'
    with Process([tool, "run", "sh", "-c", script, "sh", "--a $b"]) as process:
        assert process.expect(r"(\d+) (.*)").groups() == (str(process.pid), "--a $b")
        assert process.wait(check=False).returncode == 42
    piped = run([tool, "run", "sh", "-c", "kill -PIPE $$"], check=False)
    assert piped.returncode == -signal.SIGPIPE


@pytest.mark.parametrize(("command", "status"), [("no-such-program", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_start(tool, command, status):
    result = run([tool, "run", "--", command], check=False)
    assert result.returncode == status
    assert f"cannot run {command}" in result.stderr


@pytest.mark.parametrize(
    ("name", "cause"), [("a b", "' ' in its path"), ("a:b", "':' in its path"), ("ab", "missing")]
)
def test_an_installation_that_cannot_work_says_why(tool, tmp_path, name, cause):
    (tmp_path / name / "bin").mkdir(parents=True)
    result = run([shutil.copy(tool, tmp_path / name / "bin"), "run", "true"], check=False)
    assert result.returncode == 1
    assert cause in result.stderr


def test_a_link_to_the_tool_finds_the_libraries(tool, rucx, tmp_path):
    (tmp_path / "rucx").symlink_to(tool)
    assert environment(tmp_path / "rucx", "run")["LD_LIBRARY_PATH"] == str(rucx.prefix / "lib")


@pytest.mark.parametrize(
    "mpirun", ["/usr/bin/mpirun.openmpi", CLIENTS / "openmpi5/bin/mpirun"], ids=["4", "5"]
)
def test_open_mpi_ranks_on_other_hosts_get_rucx(tool, rucx, net_pair, tmp_path, mpirun):
    mpirun = require(mpirun)
    (tmp_path / "bin").mkdir()
    for name, text in {"bin/ssh": SSH, "report": REPORT}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    options = ["--allow-run-as-root", "-x", "MINE=mine", "--mca", "pml", "ob1", "-H", "far"]
    path = f"{tmp_path}/bin:{mpirun.parent}:{os.environ['PATH']}"
    # The bare name is found in the working directory, as Open MPI promises.
    result = net_pair[0].run([tool, "run", mpirun, *options, "report"], env={"PATH": path})
    assert result.stdout == f"far mine ob1 {rucx.prefix}/lib/libucp\n"
