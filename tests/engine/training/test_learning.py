"""Every method learns on real patches: its loss ends below that of a run on the same views whose weights stay put.

A loss that merely falls proves nothing, since it also moves as a queue fills, a centre settles or the views change.
"""

import copy

import pytest
import torch
from training_parts import toy_method

from slidewise.engine import Training
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.data.feed import Feed, ViewBatch
from slidewise.engine.training.methods import METHODS
from slidewise.engine.training.runs.trainer import Trainer

CPU = torch.device("cpu")
BATCH = 22
EPOCHS = 6
TILES = 110
RATES = {"lars": 3.0, "sgd": 0.03, "adamw": 1e-3}  # with so few steps, higher than the published ones
LEAST_GAIN = 0.02
pytestmark = pytest.mark.usefixtures("narrow_heads")


@pytest.fixture(scope="module")
def batches(real_data):
    """Two views of each patch and, for SRCL, the patch itself. Local crops would only add to the time."""
    views = Training("srcl", recipe="pathology").views(32)
    options = {"mean": (0.7, 0.6, 0.7), "std": (0.2, 0.2, 0.2), "batch": BATCH, "seed": 0, "augment": "torch"}
    with Feed(open_corpus(real_data / "kidney"), views, **options, device=CPU) as feed:
        return [batch for epoch in range(EPOCHS) for batch in feed.batches(epoch)]


def last_epoch(losses):
    return torch.stack(losses[-TILES // BATCH :]).mean().item()


@torch.no_grad()
def loss_without_learning(method, batches):
    losses = []
    for step, batch in enumerate(batches):
        losses.append(method(batch, step))
        method.after_update(step)
    return last_epoch(losses)


def gain_and_spread(name, batches, **settings):
    """How much lower the last epoch's loss is than without learning, and the spread of the last step's outputs."""
    method = toy_method(name, TILES, "torch", epochs=EPOCHS, batch=BATCH, warm_up=0.5, **settings)
    batches = [ViewBatch(batch.ids, batch.views[: 3 if name == "srcl" else 2]) for batch in batches]
    idle = loss_without_learning(copy.deepcopy(method), batches)
    trainer = Trainer(method, CPU)
    readings = [trainer.step(batch, step) for step, batch in enumerate(batches)]
    return idle - last_epoch([reading["loss"] for reading in readings]), readings[-1]["spread"]


@pytest.mark.parametrize("defaults", ["published", "adapting"])
@pytest.mark.parametrize("name", METHODS)
def test_the_loss_ends_below_that_of_a_run_that_does_not_learn(name, defaults, batches):
    lr = RATES[Training(name).method_defaults.optimiser] if defaults == "published" else None
    gain, spread = gain_and_spread(name, batches, defaults=defaults, lr=lr)
    assert gain > LEAST_GAIN and spread > 0.05


@pytest.mark.parametrize("name", ["moco-v2", "moco-v3"])
def test_a_rate_of_next_to_nothing_gains_nothing(name, batches):
    assert abs(gain_and_spread(name, batches, lr=1e-9)[0]) < LEAST_GAIN / 20
