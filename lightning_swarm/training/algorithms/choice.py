"""The one place where an algorithm's settings select its class."""

from lightning_swarm.config.algorithms import Delayed, DiLoCo
from lightning_swarm.config.settings import Settings
from lightning_swarm.training.algorithms.delayed import DelayedAlgorithm
from lightning_swarm.training.algorithms.diloco import DiLoCoAlgorithm
from lightning_swarm.training.algorithms.exact import ExactAlgorithm
from lightning_swarm.training.algorithms.shared_weights import SharedWeights
from lightning_swarm.training.gradients.collector import GradientCollector
from lightning_swarm.training.rounds import Rounds


def make_algorithm(
    rounds: Rounds, gradients: GradientCollector, settings: Settings, shared: SharedWeights
) -> ExactAlgorithm:
    """Build the algorithm that `settings.algorithm` describes."""
    match settings.algorithm:
        case DiLoCo():
            return DiLoCoAlgorithm(rounds, gradients, settings, settings.algorithm, shared)
        case Delayed():
            return DelayedAlgorithm(rounds, gradients, settings)
    return ExactAlgorithm(rounds, gradients, settings)
