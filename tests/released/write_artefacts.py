"""Write artefacts.tar.xz. It runs under release 0.2.0 only, whose private modules it imports: see README.md."""

import json
import os
import shutil
import signal
import socket
import sys
import tarfile
import tempfile
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import released_jobs as jobs
import torch
from PIL import Image, ImageDraw

from slidewise import probes
from slidewise.engine import Embedder, Runtime, TrainingObserver
from slidewise.engine.kidney import draw_kidney
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.training import run as training_run
from slidewise.probes.dense import loop as tuning_loop
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.mil import training as mil_training
from slidewise.probes.predict import predict
from slidewise.probes.search import Indexing, build_index

ARCHIVE = Path(__file__).absolute().with_name("artefacts.tar.xz")
FIELD_PX = (352, 224)
LIVE_CHANNELS = 6
NARROW_HEADS = {"barlow_twins.WIDTH": 256, "dino.OUTPUTS": 512, "byol.HIDDEN": 256, "dino.HIDDEN": 256}
NARROW_HEADS["moco_v3.HIDDEN"] = 256

STUDY = f"""
[data]
inputs = "manifest.csv"
labels = "labels.csv"
mpp = {jobs.MPP}
tile = 64

[train]
encoder = "{jobs.ENCODER}"
epochs = 1
batch = 16
size = 32

[runs.simclr]

[probes.linear]
fractions = [1.0]
"""


def write_inputs():
    """Twelve synthetic fields of kidney: as slides, as images with masks, and cut into patches."""
    for folder in ("slides", "new_slides", "fields/images", "fields/masks", "new_fields"):
        Path(folder).mkdir(parents=True)
    manifest = ["path,slide_id,patient_id"]
    labels = ["slide_id,patient_id,label"]
    for number in range(12):
        drawing = draw_kidney(*FIELD_PX, jobs.MPP, seed=number, sclerotic=number % 2 == 1)
        image = Image.fromarray(drawing.pixels)
        name = f"case-{number}"
        if number >= 10:
            write_svs(Path(f"new_slides/{name}.svs"), drawing.pixels, jobs.MPP, downsamples=(1,))
            image.save(f"new_fields/{name}.jpg", quality=50)
            continue
        write_svs(Path(f"slides/{name}.svs"), drawing.pixels, jobs.MPP, downsamples=(1,))
        manifest.append(f"slides/{name}.svs,{name},P{number}")
        labels.append(f"{name},P{number},{'scarred' if number % 2 else 'normal'}")
        image.save(f"fields/images/{name}.jpg", quality=50)
        mask = Image.new("L", FIELD_PX)
        for structure in drawing.annotations:
            ImageDraw.Draw(mask).polygon(structure.outline.ravel().tolist(), 255)
            box = (*structure.outline.min(0), *structure.outline.max(0))
            Path("patches", structure.name).mkdir(parents=True, exist_ok=True)
            image.crop(box).resize((48, 48)).save(f"patches/{structure.name}/{number}.jpg")
        mask.save(f"fields/masks/{name}.png")
    Path("manifest.csv").write_text("\n".join(manifest))
    Path("three.csv").write_text("\n".join(manifest[:4]))
    Path("labels.csv").write_text("\n".join(labels))
    Path("study.toml").write_text(STUDY)


@torch.no_grad()
def thin_out(model):
    """Keep the first few channels of each layer, and hold the rest at zero, so that the files compress."""
    for name, weight in model.named_parameters():
        mask = torch.zeros_like(weight)
        # DINO scales each row of its last layer to unit length, and a detector has few outputs.
        all_outputs = name.endswith(("projector.5.weight", "bbox_pred.weight"))
        outputs = slice(None if all_outputs else LIVE_CHANNELS)
        if weight.ndim == 1:
            mask[outputs] = 1
        else:
            mask[outputs, :LIVE_CHANNELS] = 1
        weight.masked_fill_(mask == 0, 0)
        if weight.requires_grad:
            weight.register_hook(lambda gradient, mask=mask: gradient.masked_fill(mask == 0, 0))
    for name, statistics in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            statistics[LIVE_CHANNELS:] = float(name.endswith("running_var"))
    return model


@contextmanager
def thin_networks():
    """Thin out every network that is built for training."""
    build_method = training_run.build_method
    build_mil = mil_training.build
    make_optimiser = tuning_loop._optimiser

    def thin_optimiser(model, settings):
        return make_optimiser(thin_out(model.requires_grad_()), settings)

    with (
        patch.object(training_run, "build_method", lambda *arguments: thin_out(build_method(*arguments))),
        patch.object(mil_training, "build", lambda *arguments: thin_out(build_mil(*arguments))),
        patch.object(tuning_loop, "_optimiser", thin_optimiser),
    ):
        yield


@contextmanager
def narrow_heads():
    with ExitStack() as stack:
        for constant, value in NARROW_HEADS.items():
            stack.enter_context(patch(f"slidewise.engine.training.methods.{constant}", value))
        yield


class PressCtrlC(TrainingObserver):
    """Stops a run one step into its last epoch of two."""

    def stepped(self, done, steps, latest):
        if done == steps // 2 + 1:
            os.kill(os.getpid(), signal.SIGINT)


def stop_after_a_checkpoint(message):
    if message.startswith("Step 2/"):
        raise KeyboardInterrupt


def write_stores():
    with Embedder(jobs.ENCODER, Runtime(device="cpu")) as embedder:
        embedder.embed("manifest.csv", "store", jobs.TILES)
        embedder.embed("patches", "patch-store")
    jobs.embed_in_int8()
    build_index("store", settings=Indexing(kind="compressed"))
    build_index("patch-store", settings=Indexing(kind="exact"))


def write_runs():
    with thin_networks():
        jobs.train_on_slides("finished")
        jobs.study_scores()
        with suppress(KeyboardInterrupt):
            jobs.train_on_slides("interrupted/slides", PressCtrlC())
        for method in jobs.METHODS:
            with narrow_heads(), suppress(KeyboardInterrupt):
                jobs.train_on_patches(method, PressCtrlC())
        for task in jobs.FINE_TUNINGS:
            jobs.fine_tune(task)
            with suppress(KeyboardInterrupt):
                jobs.fine_tune_briefly(task, note=stop_after_a_checkpoint)


def write_predictions():
    probes.evaluate(probes.from_store("store", "labels.csv"), "models/linear", [probes.Linear(fractions=(0.5,))])
    with thin_networks():
        for model in jobs.MIL_MODELS:
            classify_slides("store", "labels.csv", f"models/{model}", Mil(model=model, folds=2, epochs=2, lr=0.01))
    predict("models/linear", "new_slides", "predictions/linear")
    for task in jobs.FINE_TUNINGS:
        jobs.predict_from_pixels(task, f"predictions/{task}")


def record_results():
    """Go on with each job, in a copy of the artefacts and with nothing thinned, as the tests will."""
    expected = {"stores": {}, "searches": {}, "training": {}, "fine-tuning": {}, "mil": {}}
    for name in jobs.STORES:
        expected["stores"][name] = jobs.store_contents(name)
    for name in ("store", "patch-store"):
        expected["searches"][name] = jobs.searches(name)
    for name in ("finished", "interrupted/slides"):
        expected["training"][name] = jobs.training_result(jobs.train_on_slides(name))
    for method in jobs.METHODS:
        with narrow_heads():
            expected["training"][method] = jobs.training_result(jobs.train_on_patches(method))
    for task in jobs.FINE_TUNINGS:
        jobs.fine_tune_briefly(task)
        expected["fine-tuning"][task] = jobs.fine_tuning_result(f"interrupted/{task}")
    for model in jobs.MIL_MODELS:
        expected["mil"][model] = jobs.mil_predictions(model)
    expected["study"] = jobs.study_scores()
    return expected


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(folder):
    folder.mkdir(parents=True)
    with chdir(folder), patch.object(socket, "gethostname", lambda: "example"):
        write_inputs()
        write_stores()
        write_runs()
        write_predictions()
        for picture in [*folder.rglob("report.html"), *folder.rglob("*.png"), *folder.rglob("*.svg")]:
            if picture.parts[len(folder.parts)] in ("models", "finished", "interrupted", "study"):
                picture.write_bytes(b"")  # they are large, and no code reads them
        with tempfile.TemporaryDirectory() as scratch, chdir(shutil.copytree(folder, Path(scratch, "copy"))):
            expected = record_results()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(folder, ".", filter=anonymous)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
