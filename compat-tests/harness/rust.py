"""The Rust tests, for running in a guest or on a test double."""

import functools
import json
import os
from pathlib import Path

from harness.paths import REPO
from harness.process import run


@functools.cache
def transport_tests() -> Path:
    """Built with the whole workspace's features, as `make test` has built it already."""
    build = [os.environ.get("CARGO", "cargo"), "test", "--locked", "--workspace", "--lib"]
    lines = run([*build, "--no-run", "--message-format=json"], cwd=REPO, timeout=1200).stdout
    built = [message for message in map(json.loads, lines.splitlines()) if "target" in message]
    tests = (message.get("executable") for message in built if message["target"]["name"] == "uct")
    (path,) = filter(None, tests)
    return Path(path)
