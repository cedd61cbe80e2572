"""Hosts for peers: network namespaces around a router of their own, with no route to anywhere else."""

import contextlib
import ctypes
import fcntl
import itertools
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

_networks = itertools.count()
_TUNSETIFF, _IFF_TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def is_available() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, ["ip", "tc", "nft"]))


def _run(namespace: str, script: str) -> str:
    command = ["ip", "netns", "exec", namespace, "sh", "-ec", script]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    hub: str
    port: str

    def command(self, arguments: list[str]) -> list[str]:
        # torchft tells other peers the host name, so that has to be the address.
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.address]
        return ["ip", "netns", "exec", self.namespace, *named, *arguments]

    def enter(self) -> None:
        """Move the calling thread here, with the threads and processes that it starts later."""
        with open(f"/run/netns/{self.namespace}") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), "setns")

    def shape(self, mbit: float) -> None:
        tbf = f"root tbf rate {mbit}mbit burst {max(16, round(mbit))}kb latency 50ms"
        _run(self.namespace, f"tc qdisc replace dev eth0 {tbf}")
        _run(self.hub, f"tc qdisc replace dev {self.port} {tbf}")

    def cut(self, *, outward: bool = True) -> None:
        """Lose packets in silence: those to this host, and with `outward` those from it."""
        for side in ["oifname", "iifname"][: 1 + outward]:
            _run(self.hub, f"nft add rule ip cuts {self.port} {side} {self.port} drop")

    def heal(self) -> None:
        _run(self.hub, f"nft flush chain ip cuts {self.port}")

    def refuse_calls(self) -> None:
        chain = "{ type filter hook input priority 0; iifname eth0 ct state new drop; }"
        _run(self.namespace, f"nft 'add table ip firewall; add chain ip firewall calls {chain}'")

    @property
    def bytes_sent(self) -> int:
        return int(_run(self.namespace, "cat /sys/class/net/eth0/statistics/tx_bytes"))

    @property
    def bytes_on_loopback(self) -> int:
        return int(_run(self.namespace, "cat /sys/class/net/lo/statistics/tx_bytes"))

    @contextlib.contextmanager
    def as_router(self, forwarded_port: int | None = None) -> Iterator["Host"]:
        """Give a machine behind this one, which masquerades for it."""
        home = Host(f"{self.namespace}-home", "192.168.1.2", self.namespace, "lan")
        forward = f"iifname eth0 tcp dport {forwarded_port} dnat to {home.address};" if forwarded_port else ""
        with _namespace(home.namespace):
            _run(
                self.namespace,
                f"""sysctl -qw net.ipv4.ip_forward=1
                ip link add lan up type veth peer name eth0 netns {home.namespace}
                ip address add 192.168.1.1/24 dev lan
                nft 'add table ip nat
                    add chain ip nat out {{ type nat hook postrouting priority 100; oifname eth0 masquerade; }}
                    add chain ip nat in {{ type nat hook prerouting priority -100; {forward} }}'""",
            )
            _connect(home, "192.168.1.1")
            yield home


@contextlib.contextmanager
def hosts(count: int, mbit: float | None = None, round_trip: float = 0.0) -> Iterator[list[Host]]:
    hub = f"swarm{os.getpid()}-{next(_networks)}"
    made = [Host(f"{hub}-{number}", f"10.77.{number + 1}.2", hub, f"port{number}") for number in range(count)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_namespace(hub))
        _run(hub, "sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0")
        for host in made:
            stack.enter_context(_namespace(host.namespace))
            gateway = host.address.removesuffix("2") + "1"
            _run(
                hub,
                f"""ip link add {host.port} up type veth peer name eth0 netns {host.namespace}
                ip address add {gateway}/24 dev {host.port}
                nft 'add table ip cuts; add chain ip cuts {host.port} {{ type filter hook forward priority 0; }}'""",
            )
            _connect(host, gateway)
            if mbit:
                host.shape(mbit)
        if round_trip:
            _run(
                hub,
                "ip tuntap add delay mode tun; ip link set delay up qlen 10000; ip route add default dev delay table 7",
            )
            _run(hub, "\n".join(f"ip rule add iif {host.port} table 7" for host in made))
            command = ["ip", "netns", "exec", hub, sys.executable, "-I", __file__, str(round_trip / 2)]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        yield made


@contextlib.contextmanager
def _namespace(name: str) -> Iterator[None]:
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        _run(name, "ip link set lo up")
        yield
    finally:
        subprocess.run(["ip", "netns", "del", name], check=True)


def _connect(host: Host, gateway: str) -> None:
    _run(
        host.namespace,
        f"ip address add {host.address}/24 dev eth0; ip link set eth0 up; ip route add default via {gateway}",
    )


def _delay_packets(seconds: float) -> None:
    """Stands in for netem, which not every kernel has. Ends when its standard input does."""
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", b"delay", _IFF_TUN_WITHOUT_HEADER))
    os.nice(-10)
    queue: deque[tuple[float, bytes]] = deque()
    while sys.stdin not in select.select([device, sys.stdin], [], [], 0.001 if queue else None)[0]:
        now = time.monotonic()
        with contextlib.suppress(BlockingIOError):
            while True:
                queue.append((now + seconds, os.read(device, 2048)))
        while queue and queue[0][0] <= now:
            os.write(device, queue.popleft()[1])


if __name__ == "__main__":
    _delay_packets(float(sys.argv[1]))
