"""DiLoCo's outer step: Nesterov momentum on the mean of the peers' differences from the shared weights."""

from torch import Tensor


def outer_step(shared: Tensor, velocity: Tensor, difference: Tensor, lr: float, momentum: float) -> None:
    """Uses up `difference`. No two operations are fused, so the result has the same bits on any hardware."""
    velocity.mul_(momentum).add_(difference)
    shared.sub_(difference.add_(velocity * momentum).mul_(lr))
