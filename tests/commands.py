"""Running `lightning-swarm` in a process of its own, without the seconds that a fresh interpreter takes."""

import os
import sys

from harness import wait_until

from lightning_swarm.cli.main import main


class Command:
    def __init__(self, peers, *arguments, host=None, **environment):
        path = self._output = peers.folder / f"output {len(peers.processes)}"
        path.touch()

        def job():
            if host:
                host.enter()
                del os.environ["SWARM_HOST_MADDRS"]
            sys.stdout = sys.stderr = path.open("w", buffering=1)
            return main([*map(str, arguments)])

        self._job = peers.run(job, **environment)
        self.process, self.status = self._job.process, self._job.result

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output
        return self.output
