"""The shared batch norm against torch's own, and as one compiled graph. test_training.py has it in two processes."""

import copy

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d
from torch import distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from slidewise.engine.training.shared_norm import SharedBatchNorm, share_batch_norms


@pytest.fixture
def processes():
    """Starts a group that opens no socket. Its sums leave their input as it is, which is right for one process."""
    yield lambda count: dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm2d(3), (4, 3, 5, 2)),
        (nn.BatchNorm1d(3, affine=False, momentum=None), (6, 3)),
        (BatchNormAct2d(3), (4, 3, 5, 2)),
    ],
)
def test_alone_it_is_torchs_batch_norm(processes, layer, shape):
    processes(1)
    torch.manual_seed(0)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    shared = copy.deepcopy(layer)
    share_batch_norms(shared)
    assert isinstance(shared, SharedBatchNorm)
    for training in (True, True, False):
        inputs = (torch.randn(shape) + 100).requires_grad_()  # an offset at which moments in float32 would fail
        weights = torch.randn(shape)
        found = []
        for norm in (shared, layer):
            outputs = norm.train(training)(inputs)
            gradients = torch.autograd.grad((outputs * weights).sum(), [inputs, *norm.parameters()])
            found.append((outputs, gradients, dict(norm.state_dict())))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_resnet_with_shared_norms_compiles_as_one_graph(processes):
    processes(2)
    network = timm.create_model("test_resnet", num_classes=0).train()
    share_batch_norms(network)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(network, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    compiled(torch.randn(2, 3, 32, 32)).sum().backward()
    norms = [layer for layer in network.modules() if isinstance(layer, SharedBatchNorm)]
    assert len(graphs) == 1 and norms
    assert all(norm.num_batches_tracked == 1 and norm.weight.grad is not None for norm in norms)
