"""The network namespaces that teams run in."""

from contextlib import ExitStack
from pathlib import Path

from driver.model import Network
from harness import Namespace, connect

# Low enough that two cores can fill several, so the cap and not the CPU sets the speed.
_CAP = ["rate", "1gbit", "burst", "128k"]
_FLOW_CLASSES = 1024


def build(network: Network, stack: ExitStack, directory: Path) -> list[Namespace]:
    """No namespace, one, or two that are joined. `stack` closes them."""
    if network == "host":
        return []
    first = stack.enter_context(Namespace(directory))
    if network == "loopback":
        return [first]
    second = stack.enter_context(Namespace(directory, first))
    for link in range(2 if network == "two links" else 1):
        connect(first, second, link)
        # Data flows from the first namespace only.
        device = f"veth{link}"
        if network == "capped flows":
            _cap_each_flow(first, device, directory / "classes")
        else:
            first.configure(
                "tc", "qdisc", "add", "dev", device, "root", "tbf", *_CAP, "limit", "8m"
            )
    return [first, second]


def _cap_each_flow(host: Namespace, device: str, script: Path) -> None:
    """Hashes connections into classes that are capped one by one."""
    cap = " ".join(_CAP)
    classes = [
        f"class add dev {device} parent 1: classid 1:{number:x} htb {cap} cburst 128k quantum 65536"
        for number in range(1, _FLOW_CLASSES + 1)
    ]
    script.write_text("\n".join([f"qdisc add dev {device} root handle 1: htb default 1", *classes]))
    host.configure("tc", "-batch", str(script))
    # htb reads a packet's priority as a class: 0x10001 is 1:1.
    host.configure(
        "nft",
        "add table inet bench;"
        "add chain inet bench flows { type filter hook postrouting priority 0; };"
        "add rule inet bench flows meta priority set"
        f" jhash tcp sport . tcp dport mod {_FLOW_CLASSES} offset 0x10001",
    )
