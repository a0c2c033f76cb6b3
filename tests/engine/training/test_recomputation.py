"""Gradient checkpointing changes no result, and keeps fewer activations."""

import pytest
import timm
import torch
from training_parts import noise_batch

from slidewise.engine import Hardware, SlidewiseError, Training
from slidewise.engine.training.blocks import freeze_blocks
from slidewise.engine.training.methods import METHODS
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.recomputation import check_checkpointing
from slidewise.engine.training.runs.trainer import Trainer

pytestmark = pytest.mark.usefixtures("narrow_heads")
VIT = {"depth": 4, "dynamic_img_pad": True, "drop_path_rate": 0.5}
SWIN = {"embed_dim": 12, "depths": (2, 2), "num_heads": (1, 2), "window_size": 5, "img_size": 40, "drop_path_rate": 0.5}


def one_step(name, network, options, frozen, precision, checkpointing):
    """The gradients, the weights and statistics afterwards, and the bytes that were kept for the backward pass."""
    torch.manual_seed(0)
    backbone = timm.create_model(network, num_classes=0, **options)
    freeze_blocks(backbone, frozen)
    method = METHODS[name](backbone, backbone.num_features, Schedule(Training(name, batch=4), 32))
    trainer = Trainer(method, torch.device("cpu"), Hardware(precision=precision, gradient_checkpointing=checkpointing))
    weights = {weight.untyped_storage().data_ptr() for weight in method.parameters()}
    kept = {}

    def keep(tensor):
        if tensor.ndim > 2 and tensor.untyped_storage().data_ptr() not in weights:  # the heads' have two dimensions
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.step(noise_batch(name, 0, batch=4), 50)
    return [weight.grad for weight in method.parameters()], method.state_dict(), sum(kept.values())


@pytest.mark.parametrize(
    "case",
    [
        ("simclr", "test_resnet", {"drop_path_rate": 0.5, "zero_init_last": False}, 0, "float32"),
        ("moco-v3", "test_resnet", {"zero_init_last": False}, 1, "float32"),
        ("simclr", "swin_tiny_patch4_window7_224", SWIN, 0, "float32"),
        ("dino", "test_vit", VIT, 0, "float32"),
        ("dinov2", "test_vit", VIT, 0, "float32"),
        ("dinov2", "test_vit", VIT | {"embed_dim": 16}, 1, "bfloat16"),
    ],
    ids=lambda case: f"{case[0]}-{case[1]}-{case[3]}",
)
def test_a_step_is_the_same_and_keeps_less(case):
    *expected, all_kept = one_step(*case, False)
    *found, kept = one_step(*case, True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert kept < 0.75 * all_kept


def test_a_network_that_cannot_is_refused():
    with pytest.raises(SlidewiseError, match="needs a network for which timm offers it"):
        check_checkpointing(torch.nn.Conv2d(3, 4, 3))


def test_timms_older_form_is_refused(monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", True)
    with pytest.raises(SlidewiseError, match="TIMM_REENTRANT_CKPT"):
        check_checkpointing(timm.create_model("test_vit"))
