"""C programs of named cases, as support/check.h defines them."""

import re
from collections.abc import Iterator
from pathlib import Path

from harness.compiler import Compiler
from harness.paths import REPO, STOCK_PREFIX

_SHARED = [REPO / "compat-tests/support", REPO / "compat-tests/ucp/common"]


def read_cases(source: Path) -> Iterator[tuple[str, list[str]]]:
    """The name and the labels of each `CASE(name, label, ...)`."""
    for arguments in re.findall(r"^CASE\(([^)]*)\)", source.read_text(), re.MULTILINE):
        name, *labels = re.findall(r"\w+", arguments)
        yield name, labels


def build_cases(compiler: Compiler, source: Path) -> Path:
    includes = [f"-I{directory}" for directory in _SHARED]
    shared = compiler.build(
        *(part for directory in _SHARED for part in sorted(directory.glob("*.c"))),
        flags=[*includes, f"-I{STOCK_PREFIX}/include", "-r", "-nostdlib"],
    )
    return compiler(source, shared, flags=[*includes, "-ldl"])
