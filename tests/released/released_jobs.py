"""The jobs behind the released artefacts, and what is read from their results.

`write_artefacts.py` runs them under release 0.2.0, and the tests run them again under today's code. They therefore use
nothing but what that release's manual documents. All paths are relative to the folder of artefacts.
"""

import csv
import json
import zlib
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open

from slidewise.engine import Hardware, Runtime, Settings, Store, Training, embed, train
from slidewise.engine.encoders.load import load_encoder
from slidewise.probes import run_study
from slidewise.probes.dense.finetuning import finetune
from slidewise.probes.dense.settings import Classify, Detect, Segment
from slidewise.probes.predict import Reading, predict
from slidewise.probes.search import Archive

ENCODER = "timm:test_resnet@random"
MPP = 2.0
TILES = Settings(mpp=MPP, tile=64, overlap=32)
STORES = ("store", "patch-store", "int8-store")
CPU = Hardware(device="cpu")

METHODS = ("simclr", "moco-v2", "swav", "barlow-twins", "srcl", "moco-v3", "byol", "simsiam", "moby", "dino")
MIL_MODELS = ("clam-sb", "clam-mb", "abmil", "dsmil", "transmil", "mean")
_SHORT = {"steps": 4, "batch": 2, "validations": 2, "slide_mpp": MPP, "examples": 0, "device": "cpu"}
FINE_TUNINGS = {
    "classify": ("patches", Classify(**_SHORT)),
    "detect": ("fields", Detect(**_SHORT, crop=64, radius_um=60)),
    "segment": ("fields", Segment(**_SHORT, crop=64)),
}


def embed_in_int8():
    encoders = ["resnet18@random", "timm:test_vit@random"]
    settings = Settings(mpp=MPP, tile=64, precision="int8")
    return embed("three.csv", "int8-store", encoders, settings, runtime=Runtime(device="cpu"))


def store_contents(folder):
    """For each feature file: its patient, and a checksum of its features and of its tiles' places."""
    store = Store(folder)
    contents = {}
    for encoder in store.encoders:
        for slide in store.slides(encoder):
            places = slide.coords.tolist() if slide.coords is not None else list(slide.paths)
            checksum = zlib.crc32(slide.features.tobytes() + json.dumps(places).encode())
            contents[f"{encoder}/{slide.id}"] = [store.record(slide.id).patient, len(slide), checksum]
    return contents


def train_on_slides(out, observer=None):
    training = Training("simclr", epochs=2, batch=16, size=32, snapshot_every=1)
    tiles = Settings(mpp=MPP, tile=64)
    return train("three.csv", out, ENCODER, training, settings=tiles, hardware=CPU, observer=observer)


def train_on_patches(method, observer=None):
    training = Training(method, epochs=2, batch=8, size=32)
    return train("patches", f"interrupted/{method}", ENCODER, training, hardware=CPU, observer=observer)


def fine_tune_briefly(task, **options):
    data, settings = FINE_TUNINGS[task]
    return finetune(task, data, ENCODER, f"interrupted/{task}", settings, **options)


def fine_tune(task):
    """For long enough that the model finds something."""
    data, settings = FINE_TUNINGS[task]
    settings = replace(settings, steps=80, batch=4, lr=0.02, encoder_lr=0.01)
    if task != "classify":
        settings = replace(settings, mpp=4 * MPP)
    return finetune(task, data, ENCODER, f"models/{task}", settings)


def predict_from_pixels(task, out):
    """Each image is taken whole, so that the result does not depend on the rule for tissue."""
    inputs = "patches/tubule" if task == "classify" else "new_fields"
    return predict(f"models/{task}", inputs, out, Reading(slide_mpp=MPP, kind="patches"))


def mil_predictions(model):
    return read_table(predict(f"models/{model}", "predictions/linear/store", f"again/{model}").table)


def study_scores():
    findings = run_study("study.toml", "study")
    return {entry.name: findings.score(entry).value.mean for entry in findings.ranking}


def searches(store):
    """A few queries of each kind, as (slide, row, score) for each hit."""
    archive = Archive(store)
    answers = [archive.like_image("patches/tubule/0.jpg", k=5)]
    if store == "store":
        answers.append(archive.at("case-1", 170, 110, k=5, exclude="patient"))
        answers.append(archive.similar_slides("case-1", k=5))
    return [[hit.slide, hit.row, hit.score] for hits in answers for hit in hits]


def encoder_output(spec):
    encoder = load_encoder(spec)
    ramp = torch.linspace(-2, 2, 3 * encoder.size**2)
    return encoder.module(torch.sin(50 * ramp).view(1, 3, encoder.size, encoder.size))[0].tolist()


def training_result(run):
    losses = [float(row["loss"]) for row in read_table(run.root / "log.csv")]
    return {"losses": losses, "output": encoder_output(run.encoder)}


def fine_tuning_result(run):
    """The loss of each validation, from the documented header of the saved model."""
    [model] = Path(run).glob("models/*.safetensors")
    with safe_open(model, "pt") as file:
        details = json.loads(file.metadata()["slidewise"])["details"]
    return [validation["loss"] for validation in details["history"]]


def read_table(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
