"""Runs one program on stock UCX and on rucx, in network namespaces of its own.

def test_echo(library, compile_c, net):
    program = compile_c(Path(__file__).with_name("echo.c"))
    result = net.run(library.command(program, "--size", 8), env={"UCX_TLS": "tcp"})
    assert "ok" in result.stdout
"""

from harness.compiler import Compiler
from harness.library import Library
from harness.loader import LoaderLog
from harness.namespace import Namespace, connect
from harness.paths import CLIENTS, REPO, RUCX_PREFIX, STOCK_PREFIX, require, unavailable
from harness.process import Command, Process, Result, run

__all__ = [
    "CLIENTS",
    "REPO",
    "RUCX_PREFIX",
    "STOCK_PREFIX",
    "Command",
    "Compiler",
    "Library",
    "LoaderLog",
    "Namespace",
    "Process",
    "Result",
    "connect",
    "require",
    "run",
    "unavailable",
]
