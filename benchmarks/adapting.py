"""Which of the defaults for adapting matter? Train on most of a `train` folder of patches, and score on the rest.

    python -m benchmarks.adapting colon/train simclr simclr,frozen=0 moco-v2,temperature=0.2,area=0.3

A trial is a method, and then any settings of `Training`, `Adapting` or `View` that differ from its defaults. Three more
are the ablation's own: `share` is the encoder's rate as a multiple of `lr`, `fixed_statistics=True` keeps batch norm's
statistics in the trained blocks too, and `plain_statistics=True` adds a score with statistics of unaugmented patches.

No test set is read. Patches do not say which slide they came from, and a slide's colour gives its class away. So each
score is given twice: as it is, and with the patches of a similar stain kept from the probe that labels a patch.
"""

import argparse
import ast
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler, normalize
from torch import Tensor, nn

from slidewise.engine import Training, allow_memory_recycling, train
from slidewise.engine.encoders.load import Encoder, load_encoder
from slidewise.engine.training import blocks, settings
from slidewise.engine.training.data.recipes import View, recipe
from slidewise.engine.training.defaults import ADAPTING, Adapting
from slidewise.engine.training.methods.base import Method, Schedule
from slidewise.engine.training.runs import run as training_run
from slidewise.engine.training.runs.start import load_start
from slidewise.engine.training.runs.trainer import build_method

VALIDATION_SHARE = 0.2
STAIN_GROUPS = 12  # in each class
FOLDS = 4
REMEASURED = "  with batch norm's statistics of plain patches"
DRAWS = {4: 20, 40: 4, None: 1}  # by the number of labels in each class; None is all


class Patches:
    """The patches at the size of the views, with their classes, their split and their stain folds."""

    def __init__(self, folder: Path, size: int) -> None:
        self.files = sorted(folder.glob("*/*.jpg"))
        self.labels = np.unique([file.parent.name for file in self.files], return_inverse=True)[1]
        resized = (
            Image.open(file).convert("RGB").resize((size, size), Image.Resampling.BICUBIC) for file in self.files
        )
        self.pixels = np.stack([np.asarray(image) for image in resized])
        self.is_validation = np.random.default_rng(0).random(len(self.files)) < VALIDATION_SHARE
        self.stain_folds = np.zeros(len(self.files), int)
        colours = np.percentile(self.pixels, [10, 40], axis=(1, 2)).transpose(1, 0, 2).reshape(len(self.files), -1)
        tints = StandardScaler().fit_transform(np.log1p(colours))
        for label in np.unique(self.labels):
            own = self.labels == label
            self.stain_folds[own] = KMeans(STAIN_GROUPS, random_state=0).fit_predict(tints[own]) % FOLDS

    def batches(self, encoder: Encoder, rows: np.ndarray) -> list[Tensor]:
        images = (torch.from_numpy(self.pixels[rows]) / 255 - torch.tensor(encoder.mean)) / torch.tensor(encoder.std)
        return list(images.permute(0, 3, 1, 2).split(64))


def scores(
    features: np.ndarray, labels: np.ndarray, known: np.ndarray, asked: np.ndarray, share: int = 1
) -> np.ndarray:
    """Linear accuracy with 4, 40 and all labels of each class, over a `share` of the draws, and ACC@1."""
    rng = np.random.default_rng(0)
    standard = StandardScaler().fit(features[known]).transform(features)
    by_class = [np.flatnonzero(known & (labels == label)) for label in np.unique(labels)]
    found = []
    for count, draws in DRAWS.items():
        accuracies = []
        for _ in range(max(1, draws // share)):
            rows = np.concatenate([rng.permutation(own)[:count] for own in by_class])
            model = LogisticRegression(tol=1e-3, max_iter=1000).fit(standard[rows], labels[rows])
            accuracies.append(model.score(standard[asked], labels[asked]))
        found.append(np.mean(accuracies))
    unit = normalize(features)
    nearest = (unit[asked] @ unit[known].T).argmax(1)
    return np.array([*found, np.mean(labels[known][nearest] == labels[asked])])


@torch.no_grad()
def report(name: str, encoder: Encoder, patches: Patches) -> None:
    network = encoder.module.to(memory_format=torch.channels_last)
    features = torch.cat([network(batch) for batch in patches.batches(encoder, np.arange(len(patches.files)))]).numpy()
    held_out = patches.is_validation
    plain = scores(features, patches.labels, ~held_out, held_out)
    folds = [patches.stain_folds == fold for fold in range(FOLDS)]
    by_fold = [scores(features, patches.labels, ~held_out & ~fold, fold, share=2) for fold in folds]
    apart = np.average(by_fold, 0, [fold.sum() for fold in folds])
    cells = " | ".join(" ".join(f"{value:.3f}" for value in row) for row in (plain, apart))
    print(f"{cells} | {np.mean([plain, apart]):.3f} | {name}", flush=True)


@torch.no_grad()
def with_plain_statistics(encoder: Encoder, patches: Patches, start: Encoder | None = None) -> Encoder:
    """Measure batch norm's statistics again on unaugmented patches, in the layers that have moved from `start`."""
    for name, layer in encoder.module.named_modules():
        if not isinstance(layer, nn.BatchNorm2d):
            continue
        if start and torch.equal(layer.weight, start.module.get_parameter(f"{name}.weight")):
            continue
        layer.reset_running_stats()
        layer.momentum = None
        layer.train()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~patches.is_validation))[:512]
    for batch in patches.batches(encoder, rows):
        encoder.module(batch)
    encoder.module.eval()
    return encoder


def parse(trial: str) -> tuple[str, dict[str, Any]]:
    method, *pairs = trial.split(",")
    changes: dict[str, Any] = dict(pair.split("=") for pair in pairs)
    for name, text in changes.items():
        with suppress(ValueError, SyntaxError):
            changes[name] = ast.literal_eval(text)
    if "area" in changes:
        changes["area"] = (changes["area"], 1.0)
    return method, changes


def take(changes: dict[str, Any], owner: type) -> dict[str, Any]:
    """Remove the changes that name a field of `owner`, and return them."""
    return {each.name: changes.pop(each.name) for each in fields(owner) if each.name in changes}


def build_with_fixed_statistics(encoder: Encoder, schedule: Schedule) -> Method:
    method = build_method(encoder, schedule)
    for layer in method.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()
    return method


def changed_defaults(method: str, changes: dict[str, Any]) -> ExitStack:
    """Within it, the product has these values where it offers users no setting."""
    stack = ExitStack()
    adapting = replace(ADAPTING[method].adapting or Adapting(), **take(changes, Adapting))
    stack.enter_context(patch.dict(ADAPTING, {method: replace(ADAPTING[method], adapting=adapting)}))
    of_views = take(changes, View)
    stack.enter_context(
        patch.object(settings, "recipe", lambda *given: [replace(view, **of_views) for view in recipe(*given)])
    )
    if "share" in changes:
        stack.enter_context(patch.object(blocks, "adapting_share", return_value=changes.pop("share")))
    if changes.pop("fixed_statistics", False):
        stack.enter_context(patch.object(training_run, "build_method", build_with_fixed_statistics))
    if changes:
        raise SystemExit(f"There is no setting {', '.join(changes)}.")
    return stack


def run_trial(trial: str, patches: Patches, options: argparse.Namespace) -> None:
    method, changes = parse(trial)
    plain_statistics = changes.pop("plain_statistics", False)
    training = Training(method, **{"epochs": options.epochs, "size": options.size} | take(changes, Training))
    kept = {file.parts[-2:] for file in np.array(patches.files)[~patches.is_validation]}

    def is_kept(name: str, _: str | None) -> bool:
        return Path(name).parts[-2:] in kept

    began = time.process_time()
    with tempfile.TemporaryDirectory() as out, changed_defaults(method, changes):
        run = train(options.patches, out, options.encoder, training, keep=is_kept)
        encoder = load_encoder(run.encoder)
    losses = f"loss {run.history[0]['loss']:.2f} to {run.history[-1]['loss']:.2f}"
    report(f"{trial} ({losses}, {time.process_time() - began:.0f} s)", encoder, patches)
    if plain_statistics:
        report(REMEASURED, with_plain_statistics(encoder, patches, load_encoder(options.encoder)), patches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patches", type=Path, help="a folder of JPEG patches for each class")
    parser.add_argument("trials", nargs="+", help="`start` scores the encoder as it is")
    parser.add_argument("--encoder", default="resnet18")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    allow_memory_recycling()
    patches = Patches(options.patches, options.size)
    print("linear 4, 40, all; ACC@1 | the same with stains apart | mean | trial")
    for trial in options.trials:
        if trial == "start":
            start, _ = load_start(options.encoder, Training("simclr", size=options.size))
            report(trial, start, patches)
            report(REMEASURED, with_plain_statistics(start, patches), patches)
        else:
            run_trial(trial, patches, options)


if __name__ == "__main__":
    main()
