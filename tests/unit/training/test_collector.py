"""Accumulating on a device that runs behind the host."""

import pytest
import torch

from lightning_swarm.training.gradients.collector import BatchOutcome, GradientCollector
from lightning_swarm.training.gradients.scaling import LossScaling
from lightning_swarm.training.metrics.means import read_means
from lightning_swarm.training.optim.layout import Layout
from lightning_swarm.training.replica.replica import Replica
from tests.support.simulated_gpu import any_gpu


class Rig:
    """Two parameters, whose gradients a test dictates. A batch has 2 samples, and the target is 2."""

    def __init__(self, gpu, dtype=torch.float32, memory_format=torch.contiguous_format, in_place=False):
        device = torch.device(gpu.name)
        values = torch.zeros(2, 3, 2, 2, dtype=dtype, device=device).to(memory_format=memory_format)
        self.gpu, self.model = gpu, torch.nn.ParameterList([values, values.clone()])
        self.optimizer = torch.optim.SGD(self.model.parameters())
        scaling = LossScaling(None, device)
        self.collector = GradientCollector(Replica(device), scaling, 2, in_place=in_place, on_overflow=lambda: None)
        self.collector.use(Layout(self.model, [self.optimizer]))
        self.pattern = torch.arange(24, dtype=dtype, device=device).view(values.shape)

    def batch(self, *factors, seconds=0.0):
        self.collector.begin_batch(2)
        self.gpu.work(seconds)
        sum((p * self.pattern).sum() * factor for p, factor in zip(self.model, factors, strict=False)).backward()
        self.collector.collect(self.optimizer)
        logged = [("factor", torch.full((), factors[0], device=self.pattern.device), True)]
        self.collector.finish_batch(BatchOutcome(values=logged), lambda: 0.001)

    def result(self):
        self.collector.await_batches()
        self.collector.accumulator.seal()
        return self.collector.accumulator.vector.cpu().view(2, 24)


@any_gpu
def test_speed_is_that_of_the_device(gpu):
    rig = Rig(gpu)
    for _ in range(5):
        rig.batch(1.0, seconds=0.05)
    assert rig.collector.counter.pace.seconds > 0.049


@any_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_batch_that_is_not_finite_leaves_no_trace(gpu, dtype, memory_format, bad):
    rig = Rig(gpu, dtype, memory_format)
    for factors in [1.0], [8.0, bad], [2.0]:
        rig.batch(*factors)
    assert torch.equal(rig.result(), torch.arange(24) * torch.tensor([[3], [0]]))
    collector = rig.collector
    assert (collector.counter.samples, collector.counter.dropped) == (4, {"not finite": 1})
    assert collector.accumulator.flags == bytes([1, 0])
    assert read_means(collector.means.totals()) == {"factor": 1.5}


@any_gpu
def test_reused_buffers_start_again_after_a_batch_that_is_not_finite(gpu):
    rig = Rig(gpu, in_place=True)
    for factor in 1.0, torch.nan, 4.0, 2.0:
        rig.batch(factor)
    assert torch.equal(rig.result()[0], 2.0 * torch.arange(24))
    assert (rig.collector.counter.samples, rig.collector.counter.dropped) == (2, {"not finite": 3})
