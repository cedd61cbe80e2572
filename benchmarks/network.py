"""Hosts for peers: network namespaces on a bridge of their own, with no route to anywhere else."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, arguments: list[str]) -> list[str]:
        # torchft tells other peers the host name, so that has to be the address.
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.address]
        return ["ip", "netns", "exec", self.namespace, *named, *arguments]


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    hub = f"swarm{os.getpid()}"
    made = [Host(f"{hub}-{number}", f"10.77.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as stack:
        for namespace in [hub, *(host.namespace for host in made)]:
            _ip(f"netns add {namespace}")
            stack.callback(_ip, f"netns del {namespace}")
        _ip(f"-n {hub} link add br0 up type bridge")
        for number, host in enumerate(made):
            _ip(f"-n {hub} link add port{number} up master br0 type veth peer name eth0 netns {host.namespace}")
            _ip(f"-n {host.namespace} address add {host.address}/24 dev eth0")
            _ip(f"-n {host.namespace} link set eth0 up")
            _ip(f"-n {host.namespace} link set lo up")
        yield made
