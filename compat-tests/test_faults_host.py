"""The library as a guest in somebody else's process."""

import pytest

from faults.plugin import HERE, Outcome, Scenarios, each_lane
from harness import STOCK_PREFIX

pytest_plugins = ["faults.plugin"]


@pytest.fixture
def load(compile_c, rucx, host):
    flags = [f"-I{STOCK_PREFIX}/include", "-ldl", "-Wl,-z,now,-z,relro"]
    command = rucx.command(compile_c.build(HERE / "loading.c", flags=flags), valgrind=False)
    return lambda: Outcome(host.run(command, env={"RUCX_SHM_DIRS": "/dev/shm"}))


def test_loading_changes_nothing(load):
    outcome = load()
    for change in ("threads", "descriptors", "signals", "patched"):
        assert outcome[f"loaded_{change}"] == 0, change
    assert outcome.log == []


def test_a_worker_adds_one_thread_and_no_handler_or_patch(load):
    outcome = load()
    assert outcome["working_threads"] <= 1
    assert outcome["working_signals"] == 0
    assert outcome["working_patched"] == 0


def test_loading_takes_under_a_millisecond(load, slack):
    assert min(load()["load_ms"] for _ in range(10)) < min(slack, 20)


def test_the_service_thread_takes_no_signal(scenarios):
    scenarios.run("signals_stay_with_the_program")


def test_logs_go_to_stderr(scenarios):
    outcome = scenarios.run("complain")
    assert outcome.result.stdout == ""
    assert len(outcome.log) == 1
    assert "address" in outcome.log[0]


def test_logs_go_to_the_file_that_is_set(scenarios, tmp_path):
    outcome = scenarios.run("complain", env={"UCX_LOG_FILE": tmp_path / "log"})
    assert outcome.result.output == ""
    assert "address" in (tmp_path / "log").read_text()


@each_lane
def test_forked_children_start_afresh(scenarios, lane):
    assert scenarios.run("forked_children_start_afresh", lane=lane).lanes == {lane}


@each_lane
def test_stock_ucx_works_in_the_same_process(scenario_program, stock, rucx, host, lane):
    core = rucx.prefix / "lib/librucx.so.0"
    outcome = Scenarios(scenario_program, stock, host).run(
        "beside_stock_ucx", lane=lane, guest=core
    )
    assert sum("stock UCX" in line for line in outcome.log) == 1
