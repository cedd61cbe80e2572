"""What a step consists of besides its gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from torch.optim import Optimizer

from lightning_swarm.protocol.messages import Report
from lightning_swarm.protocol.spec import pack, unpack
from lightning_swarm.training.gradients.collector import Call
from lightning_swarm.training.metrics.means import read_means
from lightning_swarm.training.optim.rates import Rates


class UpdateSettings(msgspec.Struct, frozen=True, array_like=True):
    """What an update depends on, which members vote on as `Report.update_settings`."""

    rates: Rates
    calls: list[Call] = []
    local_steps: int = 1
    """The steps behind a pseudo-gradient."""

    def encode(self) -> bytes:
        """Return the compressed form that a report carries."""
        return pack(self)

    @classmethod
    def of(cls, report: Report) -> "UpdateSettings":
        """Read the settings in a report."""
        return unpack(report.update_settings, cls)


@dataclass(frozen=True)
class Update:
    """A step that is ready to be taken."""

    report: Report
    """Describes the gradient."""
    metrics: dict[str, float]
    calls: list[Call]

    @classmethod
    def of(cls, report: Report) -> "Update":
        """Return the update that a report describes."""
        return cls(report, read_means(report.metrics), UpdateSettings.of(report).calls)


StepOptimizer = Callable[[Optimizer, Update], None]
"""Steps an optimizer whose parameters hold the update's gradient."""
