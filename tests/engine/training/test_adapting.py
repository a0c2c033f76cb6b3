"""The defaults for adapting: when a run takes them, and what they do to the encoder."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from conftest import QUICK_ENCODER
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.optim import param_groups_layer_decay
from torch import nn

from slidewise.engine import Hardware, Observer, SlidewiseError, Training, train
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.training import blocks
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.methods import METHODS, Method, MethodDefaults
from slidewise.engine.training.methods.base import SHORT_RUN, Schedule
from slidewise.engine.training.methods.simclr import SimClr
from slidewise.engine.training.runs.start import load_start, settle_defaults
from slidewise.engine.training.runs.trainer import Trainer, build_method
from slidewise.engine.training.settings import upgraded_identity

CPU = Hardware(device="cpu")
SMALL = Training("simclr", epochs=2, batch=8, size=32, snapshot_every=1)
pytestmark = pytest.mark.usefixtures("narrow_heads")


@pytest.fixture(scope="module")
def patches(tmp_path_factory, kidney):
    folder = tmp_path_factory.mktemp("patches")
    for number, (x, y) in enumerate(np.random.default_rng(0).integers(400, 1000, (16, 2))):
        Image.fromarray(kidney[y : y + 48, x : x + 48]).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Weights in a file, which count as trained."""
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    save_file(load_encoder(QUICK_ENCODER).module.state_dict(), path)
    return QUICK_ENCODER.replace("random", str(path))


def weights(run, epoch):
    return load_file(run.root / f"snapshots/epoch-{epoch:04d}.safetensors")


def stored(run):
    return json.loads((run.root / "run.json").read_text())["settings"]


def trainer_of(training, tiles, encoder=QUICK_ENCODER):
    start, views = load_start(encoder, training)
    generator = torch.Generator().manual_seed(0)
    images = [torch.randn(training.batch, 3, view.size, view.size, generator=generator) for view in views]
    trainer = Trainer(build_method(start, Schedule(training, tiles)), torch.device("cpu"))
    return trainer, ViewBatch(torch.arange(training.batch), images)


class Inherits(SimClr):
    pass


class StatesItsOwn(SimClr):
    defaults = MethodDefaults("sgd", 0.1, 0.0, "moco")


@pytest.mark.parametrize(
    ("method", "asked", "encoder", "begun", "taken"),
    [
        ("srcl", "auto", "resnet18", None, "adapting"),
        ("srcl", "auto", "resnet18@run/epoch-0010.safetensors", None, "adapting"),
        ("srcl", "auto", "resnet18@random", None, "published"),
        ("srcl", "published", "resnet18", None, "published"),
        ("srcl", "auto", "resnet18", {"defaults": "published"}, "published"),
        ("srcl", "auto", "resnet18@random", {"defaults": "adapting"}, "adapting"),
        (Inherits, "auto", "resnet18", None, "adapting"),
        (StatesItsOwn, "auto", "resnet18", None, "published"),
    ],
)
def test_which_defaults_a_run_takes(method, asked, encoder, begun, taken):
    assert settle_defaults(Training(method, defaults=asked), encoder, begun).defaults == taken


@pytest.mark.parametrize("method", [StatesItsOwn, Method])
def test_a_class_with_its_own_defaults_has_none_for_adapting(method):
    with pytest.raises(SlidewiseError, match="none for adapting"):
        Training(method, defaults="adapting")


def test_the_settings_that_the_first_release_stored_mean_the_published_defaults():
    released = {
        "method": "swav", "epochs": 100, "batch": 64, "size": None, "lr": None, "warm_up": None, "recipe": "H",
        "stain": 0.0, "positives": 4, "positives_from": "mined", "mining_warm_up": None, "snapshot_every": 10,
        "seed": 0,
    }  # fmt: skip
    assert upgraded_identity(released) == Training("swav", defaults="published", recipe="srcl").identity()


def test_no_stain_jitter_is_another_run_than_the_recipes():
    usual = Training("swav", defaults="adapting")
    without = replace(usual, stain=0)
    assert usual.views(32)[0].stain > without.views(32)[0].stain == 0
    assert usual.identity() != without.identity()


class StopAtStepThree(Observer):
    def stepped(self, done, steps, latest):
        if done == 3:
            raise InterruptedError


@pytest.mark.slow
@pytest.mark.parametrize("defaults", ["published", "adapting"])
def test_a_run_resumes_exactly_with_the_defaults_that_it_began_with(defaults, patches, trained, tmp_path):
    named = replace(SMALL, method="moco-v2", defaults=defaults)
    unbroken = train(patches, tmp_path / "unbroken", trained, named, hardware=CPU)
    with pytest.raises(InterruptedError):
        train(patches, tmp_path / "run", trained, named, hardware=CPU, observer=StopAtStepThree())
    resumed = train(patches, tmp_path / "run", trained, replace(named, defaults="auto"), hardware=CPU)
    torch.testing.assert_close(weights(resumed, 2), weights(unbroken, 2), rtol=0, atol=0)
    other = replace(named, defaults="published" if defaults == "adapting" else "adapting")
    with pytest.raises(SlidewiseError, match=r"other settings.*defaults"):
        train(patches, tmp_path / "run", trained, other, hardware=CPU)


def test_a_short_run_from_trained_weights_changes_only_the_last_blocks(patches, trained, tmp_path):
    notes = []
    run = train(patches, tmp_path, trained, SMALL, hardware=CPU, observer=notes.append)
    before, after = weights(run, 0), weights(run, 2)
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"layer3", "layer4"} and stored(run)["defaults"] == "adapting"
    assert any("defaults for adapting, and trains the last 2 of the encoder's 4 blocks" in note for note in notes)


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"dinov2"}))
def test_frozen_blocks_and_their_statistics_stay_in_every_branch(method):
    trainer, batch = trainer_of(Training(method, defaults="adapting", epochs=4, batch=4, size=32, freeze=2), 8)
    before = {name: tensor.clone() for name, tensor in trainer.method.state_dict().items()}
    for step in range(3):
        assert trainer.step(batch, step)["loss"].isfinite()
    moved = [name for name, tensor in trainer.method.state_dict().items() if not torch.equal(tensor, before[name])]
    assert {name.split(".")[2] for name in moved if ".backbone." in name} == {"layer3", "layer4"}


def test_the_heads_learn_before_the_encoder_moves():
    trainer, batch = trainer_of(Training("simclr", defaults="adapting", epochs=10, batch=4, size=32), 16)
    online = trainer.method.online
    moved = []
    for step in range(3):  # 5% of 40 steps are the heads'
        before = [nn.utils.parameters_to_vector(map(torch.ravel, part.parameters())) for part in online.children()]
        trainer.step(batch, step)
        after = [nn.utils.parameters_to_vector(map(torch.ravel, part.parameters())) for part in online.children()]
        moved.append([not torch.equal(old, new) for old, new in zip(before, after, strict=True)])
    assert moved == [[False, True], [False, True], [True, True]]


def test_only_a_short_run_freezes_blocks_by_default():
    training = Training("simclr", defaults="adapting", epochs=1, batch=4)
    assert Schedule(training, 4 * SHORT_RUN).frozen_blocks(12) == 6
    assert Schedule(training, 4 * SHORT_RUN + 4).frozen_blocks(12) == 0
    assert Schedule(replace(training, defaults="published"), 400).frozen_blocks(12) == 0
    assert Schedule(replace(training, freeze=0), 400).frozen_blocks(12) == 0


def test_layer_decay_gives_the_blocks_timms_rates():
    network = timm.create_model("test_vit", num_classes=0)
    ours = blocks.relative_rates(network, 0.7)
    groups = param_groups_layer_decay(network, layer_decay=0.7)
    theirs = {weight: group["lr_scale"] for group in groups for weight in group["params"]}
    last = theirs[network.blocks[-1].mlp.fc2.weight]  # timm counts the final norm as a block of its own
    for name, weight in network.named_parameters():
        assert ours[weight] == pytest.approx(min(1, theirs[weight] / last)), name


def test_layer_decay_reaches_the_optimiser_of_a_published_run():
    trainer, batch = trainer_of(Training("byol", epochs=1, batch=4, size=32, layer_decay=0.5), 40)
    trainer.step(batch, 0)
    rates = {weight: group["lr"] for group in trainer.optimiser.param_groups for weight in group["params"]}
    backbone = trainer.method.online.backbone
    layers = (backbone.layer2[0].conv1, backbone.layer4[0].conv1, trainer.method.online.projector[0])
    assert [rates[layer.weight] / trainer.lr for layer in layers] == pytest.approx([0.25, 1, 1])


def test_the_encoders_rate_follows_the_size_of_its_weights():
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    nn.init.constant_(network[0].weight, -blocks.UNIT_WEIGHT_SIZE / 10)
    assert blocks.adapting_share(network) == pytest.approx(0.1)
    assert blocks.adapting_share(network[:1]) == pytest.approx(0.1 * blocks.SHARE_WITHOUT_BATCH_NORM)


def test_the_blocks_of_any_network_are_those_of_its_longest_list():
    parts = {
        "stem": nn.Linear(2, 2),
        "layers": nn.ModuleList(nn.Linear(2, 2) for _ in range(3)),
        "end": nn.Linear(2, 2),
    }
    assert [len(block) for block in blocks.split_into_blocks(nn.ModuleDict(parts))] == [2, 2, 2, 4]
    with pytest.raises(SlidewiseError, match="need a timm network"):
        blocks.check_blocks(nn.Linear(2, 2), 1, None)


def test_a_list_of_heads_is_not_taken_for_the_blocks():
    network = nn.Sequential(nn.Linear(64, 8), nn.ModuleList([nn.Linear(8, 2), nn.Linear(2, 2)]))
    assert [len(block) for block in blocks.split_into_blocks(network)] == [6]


@pytest.mark.parametrize(("name", "count"), [("resnet18", 8), ("regnety_002", 13), ("test_vit", 6)])
def test_a_timm_networks_blocks_are_found_inside_a_head_of_its_own(name, count):
    with torch.device("meta"):
        network = nn.ModuleDict({"trunk": timm.create_model(name, num_classes=0), "head": nn.Linear(2, 2)})
    found = blocks.split_into_blocks(network)
    assert len(found) == 1 + count and found[-1][-1] is network["head"].bias
    assert sum(map(len, found)) == len(list(network.parameters()))


def test_a_rate_that_is_meant_for_lars_is_refused_when_adapting():
    with pytest.raises(SlidewiseError, match="give --defaults published"):
        settle_defaults(Training("simclr", lr=0.3), "resnet18", None)


def test_freezing_every_block_is_refused():
    with pytest.raises(SlidewiseError, match="nothing to train: the encoder has 4 blocks"):
        load_start(QUICK_ENCODER, replace(SMALL, freeze=4))
