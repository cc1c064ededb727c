"""The fixtures of the fault tests."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import Compiler, Library, Namespace, Process, Result
from harness.process import DEADLINE, Env

HERE = Path(__file__).parent
KIB, MIB = 1 << 10, 1 << 20

#: Runs a test over each lane, as its parameter `lane`.
each_lane = pytest.mark.parametrize("lane", ["posix", "tcp"])


@dataclass(frozen=True)
class Outcome:
    """What the processes of a scenario printed."""

    result: Result

    def values(self, name: str) -> list[str]:
        return re.findall(rf"^{name}=(.*)$", self.result.stdout, re.MULTILINE)

    def __getitem__(self, name: str) -> float:
        """A figure; the largest, if several processes gave it."""
        return max(map(float, self.values(name)))

    @property
    def lanes(self) -> set[str]:
        return set(self.values("lane"))

    @property
    def log(self) -> list[str]:
        return self.result.stderr.splitlines()

    def __repr__(self) -> str:
        return " ".join(self.result.stdout.split()[:20])


@dataclass(frozen=True)
class Scenarios:
    """Runs cases on `host`. Keywords that are not named below are the case's options."""

    program: Path
    library: Library
    host: Namespace

    def start(
        self,
        case: str,
        *,
        lane: str = "posix",
        env: Env | None = None,
        valgrind: bool = True,
        **options: object,
    ) -> Process:
        """`valgrind=False` is for cases that it would falsify or cannot run."""
        words = [f"{name}={value}" for name, value in options.items()]
        if self.library.valgrind and valgrind:
            words.append("deadline=600")
        command = self.library.command(
            self.program, case, f"library={self.library.name}", *words, valgrind=valgrind
        )
        # All hosts share /tmp, where the programs are, and each has a /dev/shm of its own.
        settings = {"RUCX_SHM_DIRS": "/dev/shm", "UCX_TLS": "tcp" if lane == "tcp" else None}
        chosen = {**settings, **(env or {})}
        return self.host.start(command, env={k: v for k, v in chosen.items() if v is not None})

    def run(
        self,
        case: str,
        *,
        lane: str = "posix",
        env: Env | None = None,
        valgrind: bool = True,
        timeout: float = DEADLINE,
        **options: object,
    ) -> Outcome:
        process = self.start(case, lane=lane, env=env, valgrind=valgrind, **options)
        return Outcome(process.wait(timeout))


@pytest.fixture(scope="session")
def scenario_program(compile_c: Compiler) -> Path:
    """All cases in one program, which spares compiling the support layer for each file."""
    support, common = HERE.parent / "support", HERE / "common"
    cases = sorted(set(HERE.glob("*.c")) - {HERE / "loading.c"})
    sources = [*cases, *common.glob("*.c"), *support.glob("*.c")]
    program = compile_c(*sources, flags=[f"-I{support}", f"-I{common}", "-ldl"])
    return program.rename(program.with_name("scenarios"))


@pytest.fixture
def new_host(new_net: Callable[[], Namespace]) -> Callable[[], Namespace]:
    """Makes network namespaces that share no memory either."""

    def make() -> Namespace:
        host = new_net()
        host.configure("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
        return host

    return make


@pytest.fixture
def host(new_host: Callable[[], Namespace]) -> Namespace:
    return new_host()


@pytest.fixture
def scenarios(scenario_program: Path, rucx: Library, host: Namespace) -> Scenarios:
    return Scenarios(scenario_program, rucx, host)


@pytest.fixture(
    params=[pytest.param(40, id="loose"), pytest.param(1, id="strict", marks=pytest.mark.soak)]
)
def slack(request: pytest.FixtureRequest) -> int:
    """What a promised time is multiplied by. Only a quiet machine can hold a run to the promise."""
    return int(request.param)
