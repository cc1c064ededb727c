"""Runs mpi4py's own tests and records each outcome: `mpi4py_suite.py TEST_DIR ARGUMENT...`.

Each rank writes outcomes-RANK.txt. A test that fails can leave its peer waiting for ever, so a
line is written when a test starts, and another when it ends.
"""

import os
import runpy
import sys
import unittest

path = f"outcomes-{os.environ['OMPI_COMM_WORLD_RANK']}.txt"


def record(outcome, test):
    with open(path, "a") as file:
        print(outcome, test.id(), file=file)


class RecordingResult(unittest.TextTestResult):
    def startTest(self, test):
        super().startTest(test)
        record("started", test)

    def addSuccess(self, test):
        super().addSuccess(test)
        record("passed", test)


unittest.TextTestRunner.resultclass = RecordingResult
sys.dont_write_bytecode = True
tests = sys.argv.pop(1)
sys.path.insert(0, tests)
runpy.run_path(f"{tests}/main.py", run_name="__main__")
