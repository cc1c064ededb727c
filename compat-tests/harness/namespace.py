"""Network namespaces, which keep a test's ports and traffic to itself."""

import contextlib
import functools
import os
import signal
from pathlib import Path
from typing import Self

from harness.paths import unavailable
from harness.process import DEADLINE, Command, Env, Process, Result, run

# UCX lists devices from /sys, which shows the namespace that mounted it. `cat` keeps the
# namespace alive until its input closes, so it cannot outlive the test run.
_HOLDER = "mount -t sysfs sysfs /sys && ip link set lo up && echo ready && exec cat"
_PRIVILEGED = os.geteuid() == 0
_UNSHARE = ["unshare", "--net", "--mount", *([] if _PRIVILEGED else ["--map-root-user"])]


@functools.cache
def _refusal() -> str | None:
    probe = run([*_UNSHARE, "true"], check=False)
    return probe.stderr.strip() if probe.returncode else None


class Namespace:
    """A network and mount namespace with `lo` up. Closing it kills whatever still runs inside.

    Without root it lives in a user namespace, which it shares with `sibling`.
    """

    def __init__(self, cwd: Path, sibling: "Namespace | None" = None):
        self.cwd = cwd
        #: Its end of the first link that `connect` made.
        self.device = "lo"
        self.address = "127.0.0.1"
        self.address6 = "::1"
        self._processes: list[Process] = []

        if refusal := _refusal():
            unavailable(f"cannot make a network namespace: {refusal}")
        unshare = _UNSHARE
        if sibling and not _PRIVILEGED:
            unshare = [*sibling._nsenter(), "unshare", "--net", "--mount"]
        self._holder = Process([*unshare, "sh", "-c", _HOLDER], env=_admin_path())
        self._holder.expect("ready")
        self._identity = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._identity != os.readlink("/proc/self/ns/net")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        """A process inside, for `ip link set DEVICE netns PID`."""
        return self._holder.pid

    def enter(self, command: Command, cwd: Path | None = None) -> Command:
        """The command line that runs `command` inside, with no process in between."""
        return [*self._nsenter("--net", "--mount"), "env", "-C", cwd or self.cwd, *command]

    def start(
        self, command: Command, *, env: Env | None = None, cwd: Path | None = None
    ) -> Process:
        process = Process(self.enter(command, cwd), env=env)
        self._processes.append(process)
        return process

    def run(
        self,
        command: Command,
        *,
        env: Env | None = None,
        cwd: Path | None = None,
        timeout: float = DEADLINE,
        check: bool = True,
    ) -> Result:
        return self.start(command, env=env, cwd=cwd).wait(timeout, check=check)

    def configure(self, *command: str | int) -> Result:
        """Runs `ip`, `tc`, `nft`, `sysctl` or `mount` inside."""
        return run(self.enter(command), env=_admin_path())

    def bytes_sent(self, device: str = "lo") -> int:
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == device:
                return int(counters.split()[8])
        raise LookupError(f"the namespace has no device {device}")

    def close(self) -> None:
        for process in self._processes:
            # pytest shows this for a failed test only, when the cause is often in a peer's output.
            print(process.report())
            process.close()
        self._processes.clear()
        self._kill_orphans()
        self._holder.wait(check=False)
        self._holder.close()

    def _nsenter(self, *kinds: str) -> list[str]:
        user = [] if _PRIVILEGED else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self.pid}", *user, *kinds]

    def _kill_orphans(self) -> None:
        # The kernel reuses a namespace's identity once its last process has gone.
        if not self._holder.running:
            return
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                pid = int(entry.name)
                if pid != self.pid and os.readlink(entry / "ns/net") == self._identity:
                    os.kill(pid, signal.SIGKILL)


def connect(a: Namespace, b: Namespace, link: int = 0) -> None:
    """Joins two namespaces by devices `veth<link>`, as hosts 1 and 2 of two subnets.

    The subnets are 10.77.<link>.0/24 and fd77:<link>::/64.
    """
    device = f"veth{link}"
    a.configure("ip", "link", "add", device, "type", "veth", "peer", "name", device, "netns", b.pid)
    for host, side in enumerate((a, b), start=1):
        address, address6 = f"10.77.{link}.{host}", f"fd77:{link}::{host}"
        side.configure("ip", "address", "add", f"{address}/24", "dev", device)
        side.configure("ip", "address", "add", f"{address6}/64", "dev", device, "nodad")
        side.configure("ip", "link", "set", device, "up")
        if side.device == "lo":
            side.device, side.address, side.address6 = device, address, address6
    # The kernel marks a link as running up to a second later, and UCX ignores it until then.
    for side in (a, b):
        side.configure("sh", "-c", f"until ip link show {device} | grep -q 'state UP'; do :; done")


def _admin_path() -> Env:
    return {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
