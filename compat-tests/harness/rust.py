"""The unoptimised build with every feature, for running in a guest or on a test double."""

import functools
import json
import os
from pathlib import Path

from harness.paths import REPO
from harness.process import run


@functools.cache
def _built(*command: str) -> dict[tuple[str, str], Path]:
    """Files by their target's name and kind. `make test` has built them already."""
    cargo = [os.environ.get("CARGO", "cargo"), *command, "--locked", "--workspace"]
    lines = run([*cargo, "--all-features", "--message-format=json"], cwd=REPO, timeout=1200).stdout
    files = {}
    for it in map(json.loads, lines.splitlines()):
        if it["reason"] == "compiler-artifact":
            kind = "test" if it["profile"]["test"] else it["target"]["kind"][0]
            files[it["target"]["name"], kind] = Path(it["executable"] or it["filenames"][0])
    return files


def transport_tests() -> Path:
    return _built("test", "--lib", "--no-run")["uct", "test"]


def library_and_program() -> tuple[Path, Path]:
    """With a test, so that the crates below are those that were built for the tests."""
    files = _built("build", "--lib", "--bins", "--test", "protocols")
    return files["rucx", "cdylib"], files["rucx", "bin"]
