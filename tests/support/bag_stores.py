"""Stores of made-up features, for the tests of `mil` and `predict`."""

import csv
import json
from contextlib import closing

import numpy as np
from typer import Typer
from typer.testing import CliRunner

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.store.records import Record, write_record
from slidewise.engine.store.store import create_store
from slidewise.engine.store.writer import FeatureWriter

WIDTH, MARKED = 8, 2
SETTINGS = {"weights_hash": "0" * 64, "mpp": 0.5, "tile": 256, "overlap": 0}


def put_bag(root, name, rows, encoder="enc", patient=None, dtype="float32", **settings):
    store = create_store(root)
    made = {"tiles": len(rows), "dropped": 0, "doubts": [], "fingerprint": name, "settings": SETTINGS | settings}
    places = {"patch_size_level0": 16, "patch_height_level0": 16}
    places |= {"level0_width": 64, "level0_height": 16 * (len(rows) // 4 + 1)}
    corners = 16 * np.stack(np.divmod(np.arange(len(rows)), 4)[::-1], 1)
    with closing(FeatureWriter(store.features_path(encoder, name), rows.shape[1], dtype)) as writer:
        writer.append(rows)
        writer.publish("coords", corners, places, {"provenance": json.dumps(made)})
    write_record(store.record_path(name), Record(name, "gone.svs", "done", patient=patient, fingerprint=name))


def save_model(run, model):
    write_atomically(path := run / model.file, model.as_bytes())
    return path


def marked_bag(code, rng, tiles=12):
    """Noise. Unless the class is 0, the first MARKED tiles stand out in features of its own."""
    rows = rng.standard_normal((tiles, WIDTH)) / 2
    rows[:MARKED, code::3] += 5 * bool(code)
    return rows


def cohort(root, patients=20, classes=2, slides=1, encoder="enc", seed=0):
    """Writes root/store and root/labels.csv. Patient n has the class n % classes."""
    rng, lines = np.random.default_rng(seed), ["case_id,slide_id,label"]
    for patient in range(patients):
        for slide in range(slides):
            put_bag(
                root / "store", name := f"s{patient:02d}{'abc'[slide]}", marked_bag(patient % classes, rng), encoder
            )
            lines.append(f"p{patient},{name},c{patient % classes}")
    (root / "labels.csv").write_text("\n".join(lines) + "\n")
    return root / "store", root / "labels.csv"


def measured_cohort(root, patients=40, slides=1, seed=0, prefix="p"):
    """As `cohort`, with a `dose` that one feature shows, and a survival time that falls as the dose rises."""
    rng, lines = np.random.default_rng(seed), ["patient_id,slide_id,dose,time,event,site"]
    for patient in range(patients):
        level = rng.uniform(-1, 1)
        time, event = round(100 * np.exp(-2 * level) * rng.uniform(0.8, 1.2)), int(rng.random() < 0.75)
        for slide in range(slides):
            rows = rng.standard_normal((6, WIDTH)) / 4
            rows[:, :4] += level
            put_bag(root / "store", name := f"{prefix}{patient:02d}{'abc'[slide]}", rows)
            lines.append(f"{prefix}{patient},{name},{500 + 100 * level:.2f},{time},{event},{'AB'[patient % 2]}")
    (root / "labels.csv").write_text("\n".join(lines) + "\n")
    return root / "store", root / "labels.csv"


def invoke(command, *arguments):
    """In this process, which has imported torch already."""
    (app := Typer()).command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
