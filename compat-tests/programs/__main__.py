"""Runs generated programs in a network namespace, and shrinks those that fail."""

import argparse
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from harness import Compiler, Library, Namespace
from programs.oracle import TRANSPORTS, Oracle, Outcome, build, prepare
from programs.shrink import shrink


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("what", help=f"{', '.join(TRANSPORTS)}, or a script's file")
    parser.add_argument("seeds", nargs="?", default="1-100", help="such as 17, or 1-5000")
    parser.add_argument("--library", choices=["ucx", "ucx13", "rucx"], default="rucx")
    parser.add_argument("--peer", choices=["ucx", "ucx13"], help="the library of the odd ranks")
    parser.add_argument("--print", action="store_true", help="print the scripts and run nothing")
    parser.add_argument("--shrink", action="store_true", help="shrink a seed of each symptom")
    parser.add_argument("--tries", type=int, default=3, help="runs of each script while shrinking")
    parser.add_argument("--repeat", type=int, default=1, help="runs of each seed or script")
    parser.add_argument("--patience", type=float, default=5, help="seconds that make a hang")
    parser.add_argument("--jobs", type=int, default=4, help="how many seeds run at once")
    parser.add_argument("--set", action="append", default=[], help="such as UCX_TLS=rc,ud")
    return parser.parse_args()


def print_shrunk(oracle: Oracle, script: str, tries: int) -> bool:
    found = shrink(oracle, script, tries)
    if found:
        print(f"\n{found[0]}# {found[1].result}\n{found[1].log}", flush=True)
    return bool(found)


def run_file(oracle: Oracle, script: str, args: argparse.Namespace) -> bool:
    if args.shrink:
        return not print_shrunk(oracle, script, args.tries)
    passed = True
    for _ in range(args.repeat):
        outcome = oracle.run(script)
        print(outcome, flush=True)
        passed &= not oracle.is_failure(outcome, script)
    return passed


def run_seeds(oracle: Oracle, seeds: list[int], args: argparse.Namespace) -> bool:
    failures: dict[str, list[Outcome]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for outcome, failed in oracle.run_seeds(args.what, seeds):
        counts["failed" if failed else "passed" if outcome.ok else "excused"] += 1
        if failed:
            failures[outcome.symptom].append(outcome)
            print(outcome, flush=True)
    for symptom, outcomes in sorted(failures.items(), key=lambda item: -len(item[1])):
        print(f"{len(outcomes):5} {symptom}: seeds", *(outcome.name for outcome in outcomes[:8]))
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "excused")))
    for symptom, outcomes in failures.items() if args.shrink else []:
        for outcome in outcomes[:3]:
            print(f"\n# Seed {outcome.name}: {symptom}", end="", flush=True)
            if print_shrunk(oracle, oracle.script(args.what, outcome.name), args.tries):
                break
            print("; it did not fail again")
    return not failures


def main() -> bool:
    args = parse_arguments()
    first, _, last = args.seeds.partition("-")
    seeds = list(range(int(first), int(last or first) + 1))
    script = "" if args.what in TRANSPORTS else Path(args.what).read_text()
    named = re.search(r"^job .*transport=(\w+)", script, re.MULTILINE)
    transport = named[1] if named else args.what
    library = Library.find(args.library)
    peer = Library.find(args.peer) if args.peer else None
    with tempfile.TemporaryDirectory() as directory, Namespace(Path(directory)) as net:
        compiler = Compiler(Path(directory))
        prepare(compiler, net, transport)
        env = dict(setting.split("=", 1) for setting in args.set)
        oracle = Oracle(build(compiler), net, library, args.patience, args.jobs, env, peer)
        if script:
            return run_file(oracle, script, args)
        if args.print:
            print(*(oracle.script(args.what, seed) for seed in seeds), sep="\n", end="")
            return True
        return run_seeds(oracle, seeds * args.repeat, args)


try:
    sys.exit(0 if main() else 1)
except (pytest.skip.Exception, pytest.fail.Exception, OSError, RuntimeError) as error:
    sys.exit(str(error))
