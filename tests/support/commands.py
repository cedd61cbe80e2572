"""Running `lightning-swarm` in a process of its own, without the seconds that a fresh interpreter takes."""

import os
import sys

from lightning_swarm.cli.main import main
from tests.support.harness import on, wait_until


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
        return self._output.read_text(errors="replace")

    def wait_for(self, text):
        wait_until(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output, self.output
        return self.output


def training(peers, stop, swarm=(), **arguments):
    """A peer that trains until the file `stop` exists. It makes the file `stepped` once it has a few steps."""

    def look(trainer, _):
        trainer.should_stop = stop.exists()
        if trainer.global_step > 5:
            stop.with_name("stepped").touch()

    callbacks = [on("on_train_batch_end", look), *arguments.pop("callbacks", ())]
    return peers.start({"target_batch_size": 64, **dict(swarm)}, callbacks=callbacks, max_steps=20000, **arguments)
