"""DINOv2: its losses against lightly's, its masks, and the transformers that it takes."""

import pytest
import timm
import torch
from conftest import needs
from safetensors.torch import load_file
from training_parts import assert_same_loss, noise_batch, toy_method

from slidewise.engine import Hardware, SlidewiseError, Training, train
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.networks import ClassAndMean
from slidewise.engine.training import losses
from slidewise.engine.training.blocks import freeze_blocks
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.methods.dino_masks import draw_masks
from slidewise.engine.training.methods.dino_tokens import can_mask, encode_tokens
from slidewise.engine.training.methods.dinov2 import DinoV2

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("narrow_heads")
KINDS = {
    "plain": {},
    "registers": {"reg_tokens": 4, "no_embed_class": True, "init_values": 0.5},
    "no class token": {"class_token": False, "global_pool": "avg"},
    "attention pooling": {"class_token": False, "global_pool": "map"},
    "projection": {"pre_norm": True, "num_classes": 8},
}


def tiny_vit(**options):
    torch.manual_seed(0)
    shape = {"img_size": 28, "patch_size": 14, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 0}
    return timm.models.VisionTransformer(**shape | options, dynamic_img_size=True, dynamic_img_pad=True)


def tokens_by_hook(vit, images, hidden, mask_token):
    """timm's own forward pass, with the patches replaced on their way."""

    def replace_patches(module, inputs, patches):
        patches = patches.clone()
        patches[hidden] = mask_token
        return patches

    with vit.patch_embed.register_forward_hook(replace_patches):
        return vit.forward_features(images)


@pytest.mark.parametrize("batch_size", [8, 5])
def test_the_loss_and_its_moving_centres_are_lightlys(batch_size):
    lightly = needs("lightly.loss")
    method = toy_method("dinov2")
    student, teacher = method.online, method.target
    dino, ibot, koleo = lightly.DINOLoss(512), lightly.IBOTPatchLoss(512), lightly.KoLeoLoss()
    for weight in (method.mask_token, *teacher.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    prefix = student.backbone.num_prefix_tokens

    for step, temperature in ((0, 0.04), (15, 0.07)):
        batch = noise_batch("dinov2", step, batch=batch_size)
        images = torch.cat(batch.views[:2])
        hidden = method.masks(batch.views[0], step).hidden
        grid = hidden.view(-1, 5, 5)
        seen = teacher.projector(teacher.backbone.forward_features(images))
        tokens = tokens_by_hook(student.backbone, images, grid, method.mask_token)
        guessed = student.projector(tokens)
        local = [student(view) for view in batch.views[2:]]
        parts = {
            "dino": dino(seen[:, 0].chunk(2), [*guessed[:, 0].chunk(2), *local], teacher_temp=temperature),
            "ibot": ibot(seen[:, prefix:][hidden], guessed[:, prefix:][hidden], grid, teacher_temp=temperature),
            "koleo": sum(koleo(view) for view in tokens[:, 0].chunk(2)),
        }
        assert_same_loss(method, method(batch, step), parts["dino"] + parts["ibot"] + 0.1 * parts["koleo"])
        torch.testing.assert_close(method.metrics, parts, rtol=1e-4, atol=1e-6)
    assert len(local) == 8 and prefix == 3


def test_koleo_is_finite_for_tiles_that_are_the_same():
    features = torch.ones(4, 8, requires_grad=True)
    losses.koleo_loss(features).backward()
    assert features.grad.isfinite().all()


@pytest.mark.parametrize("name", ["dino", "dinov2"])
def test_adapting_targets_are_sinkhorns_on_about_as_many_outputs_as_tiles(name, monkeypatch):
    sinkhorn = needs("lightly.loss.swav_loss").sinkhorn
    monkeypatch.setattr("slidewise.engine.training.methods.dino.OUTPUTS", 4000)
    methods = [toy_method(name, tiles, defaults="adapting") for tiles in (32, 2000, 10**6)]
    assert [len(method.centre) for method in methods] == [1024, 2000, 4000]
    logits = 0.1 * torch.randn(16, 1024)
    torch.testing.assert_close(methods[0].targets(logits, methods[0].centre, 0.04), sinkhorn(logits, 3, 0.04))


@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (7, 7), (16, 16), (5, 9)])
@pytest.mark.parametrize("share", [4, 5])
def test_masks_keep_their_shapes_and_do_not_depend_on_the_processes(grid, share):
    tokens = grid[0] * grid[1]
    sizes = set()
    for step in range(10):
        whole = draw_masks(grid, 3, step, range(2 * share), CPU)
        halves = [draw_masks(grid, 3, step, range(start, start + share), CPU) for start in (0, share)]
        joined = torch.cat([half.hidden.view(2, share, -1) for half in halves], 1)
        assert torch.equal(joined.flatten(0, 1), whole.hidden)
        counts = joined.sum(2)
        assert (counts.min(0).values == 0).all()
        assert max(1, 0.1 * tokens - 0.5) <= counts.sum(0).min() and counts.max() <= 0.5 * tokens + 0.5
        for half in halves:
            assert half.indices[half.weights > 0].tolist() == half.hidden.flatten().nonzero()[:, 0].tolist()
            assert half.weights.sum().item() == pytest.approx(0.5)
            sizes.add(len(half.indices))
    assert len(sizes) == 1


def test_masks_are_blocks_that_change_with_the_step_and_the_seed():
    first, *others = (draw_masks((16, 16), *key, range(64), CPU).hidden for key in ((0, 0), (0, 1), (1, 0)))
    assert not any(torch.equal(first, other) for other in others)
    grid = first.view(-1, 16, 16)
    assert grid.any(0).all()
    # Tokens that were scattered at random would have a hidden neighbour a third of the time.
    assert grid[:, 1:][grid[:, :-1]].float().mean() > 0.7 and grid[:, :, 1:][grid[:, :, :-1]].float().mean() > 0.7


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_are_timms_and_a_hidden_patch_cannot_be_seen(kind):
    vit = tiny_vit(**KINDS[kind])
    images = torch.randn(2, 3, 40, 40)  # three patches a side, the last of them padded
    features, patches = encode_tokens(vit, images)
    torch.testing.assert_close(vit.head(features), vit(images))
    assert can_mask(vit) and patches.shape == (2, 9, 16)

    changed = images.clone()
    changed[:, :, 14:28, 28:] = 5
    hidden = (torch.arange(9) == 5).repeat(2, 1)
    torch.testing.assert_close(*(encode_tokens(vit, each, hidden, torch.ones(16)) for each in (images, changed)))
    assert not torch.allclose(encode_tokens(vit, changed)[0], features)


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("kind", [*KINDS, "class and mean"])
def test_every_trained_weight_gets_a_gradient(kind, frozen):
    """torchrun's processes would otherwise wait for it."""
    backbone = tiny_vit(**KINDS[kind]) if kind in KINDS else ClassAndMean(tiny_vit())
    freeze_blocks(backbone, frozen)
    method = DinoV2(backbone, 16, Schedule(Training("dinov2", batch=4), 32))
    method(noise_batch("dinov2", 0, batch=4), 0).backward()
    assert all(weight.grad is not None for weight in method.parameters() if weight.requires_grad)
    assert method.mask_token.requires_grad != bool(frozen)


def test_the_masked_encoder_is_one_graph_for_every_step():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    vit = tiny_vit(depth=1, reg_tokens=2)
    vit.set_grad_checkpointing()
    compiled = torch.compile(encode_tokens, backend=counting, dynamic=False, fullgraph=True)
    for step in range(2):
        hidden = draw_masks((3, 3), 0, step, range(2), CPU).hidden
        inputs = (vit, torch.randn(4, 3, 42, 42), hidden, torch.ones(16))
        torch.testing.assert_close(compiled(*inputs), encode_tokens(*inputs))
    assert len(graphs) == 1


@pytest.mark.parametrize("encoder", ["timm:test_resnet@random", "timm:test_convnext@random"])
def test_another_network_is_refused_before_the_inputs_are_read(encoder, tmp_path):
    with pytest.raises(SlidewiseError, match=f"plain vision transformer.*{encoder} is not one"):
        train(tmp_path / "no such slides", tmp_path / "run", encoder, Training("dinov2", size=32))


def test_a_snapshot_holds_the_teacher_as_plain_timm_weights(real_data, tmp_path):
    training = Training("dinov2", defaults="adapting", epochs=1, batch=55, size=40)
    run = train(real_data / "kidney", tmp_path, "timm:test_vit@random", training, hardware=Hardware(device="cpu"))
    timm.create_model("test_vit", num_classes=0).load_state_dict(load_file(run.encoder.partition("@")[2]))
    before, after = (load_encoder(spec) for spec in run.snapshots.values())
    assert before.weights_hash != after.weights_hash and after.module(torch.zeros(1, 3, 40, 40)).isfinite().all()
    last = run.history[-1]
    assert last["loss"] == pytest.approx(last["dino"] + last["ibot"] + 0.1 * last["koleo"], rel=1e-5)
