"""What a run measures of its encoder, and what it concludes."""

import csv
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from archives import write_archive
from conftest import QUICK_ENCODER
from PIL import Image
from safetensors.torch import load_file
from sklearn.neighbors import KNeighborsClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from slidewise.engine import Hardware, Observer, Settings, Training, train
from slidewise.engine.core.errors import StoppedError
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.data.labels import labels_of
from slidewise.engine.training.data.plain_sample import PlainSample
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs import loop, run, watch
from slidewise.engine.training.runs.monitor import partial_collapse
from slidewise.engine.training.runs.quality import effective_rank, neighbour_hits, noise_margin

CPU = Hardware(device="cpu", checkpoint_s=math.inf)
SMALL = Training("simclr", epochs=2, batch=8, size=32, snapshot_every=1)
pytestmark = pytest.mark.usefixtures("narrow_heads")


def write_patches(folder, names):
    """The class `red` is redder than any other."""
    rng = np.random.default_rng(0)
    for name in names:
        pixels = rng.integers(0, 100, (32, 32, 3), np.uint8)
        pixels[..., 0] += 150 * ("red" in name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    return folder


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    names = [f"train/{label}/{number}.png" for label in ("red", "dark") for number in range(8)]
    return write_patches(tmp_path_factory.mktemp("patches"), [*names, "test/red/0.png", "val/blue/0.png"])


def all_labels(corpus):
    return labels_of(corpus, np.arange(len(corpus)))


@pytest.mark.parametrize("shape", [(40, 7), (7, 40)])
def test_the_rank_is_the_exponential_of_the_singular_values_entropy(shape):
    features = np.random.default_rng(0).normal(1, 1, shape)
    shares = np.linalg.svdvals(features) / np.linalg.svdvals(features).sum()
    assert effective_rank(torch.tensor(features)) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()))
    assert effective_rank(torch.eye(5) @ torch.eye(5, 9)) == pytest.approx(5)
    assert effective_rank(torch.ones(shape)) == pytest.approx(1, abs=1e-4) and effective_rank(torch.zeros(shape)) == 1


def test_neighbours_come_from_other_groups_as_in_scikit_learn():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), 20)
    labels = groups % 3
    features = 3 * rng.normal(size=(12, 16))[groups] + rng.normal(size=(240, 16))
    expected = []
    for group in range(12):
        own = groups == group
        others = KNeighborsClassifier(1, metric="cosine").fit(features[~own], labels[~own])
        expected += list(others.predict(features[own]) == labels[own])
    assert neighbour_hits(torch.tensor(features), labels, groups).tolist() == expected
    assert np.mean(expected) < 0.6 < 0.95 < neighbour_hits(torch.tensor(features), labels, np.arange(240)).mean()


@pytest.mark.parametrize("tiles_a_slide", [1, 15])
def test_two_equally_good_encoders_seldom_differ_by_more_than_the_margin(tiles_a_slide):
    rng = np.random.default_rng(0)
    groups = np.arange(180) // tiles_a_slide
    labels = groups % 2

    def hits():
        features = labels[:, None] + rng.normal(size=(180, 6))[groups] + 0.3 * rng.normal(size=(180, 6))
        return neighbour_hits(torch.tensor(features), labels, groups)

    pairs = [(hits(), hits()) for _ in range(100)]
    assert sum(abs(b.mean() - a.mean()) > noise_margin(a, b, groups) for a, b in pairs) <= 5
    assert noise_margin(pairs[0][0], np.ones(180, bool), groups) < 0.45


@pytest.mark.parametrize(
    ("pattern", "kind", "groups"),
    [
        ("{label}/{n}.png", "tile", 8),
        ("{label}/biopsy{pair}_tile_{n}.png", "slide", 2),
        ("{label}/patient{pair}_slide{n}_tile_0.png", "patient", 2),
        ("{label}/TCGA-A6-268{pair}-01Z-00-DX{n}.png", "patient", 2),
    ],
)
def test_a_patchs_name_tells_whose_it_is(pattern, kind, groups, tmp_path):
    names = [pattern.format(label=label, n=n, pair=n // 2) for label in "ab" for n in range(4)]
    labels = all_labels(open_corpus(write_patches(tmp_path, names)))
    assert (labels.classes, labels.kinds, len(set(labels.groups))) == (["a", "b"], {kind: 8}, groups)


@pytest.mark.parametrize("pattern", ["{n}{m}.png", "patient{n}/{m}.png", "only/{n}{m}.png"])
def test_folders_that_are_no_classes_give_no_labels(pattern, tmp_path):
    names = [pattern.format(n=n, m=m) for n in range(3) for m in range(3)]
    assert all_labels(open_corpus(write_patches(tmp_path, names))) is None


@pytest.mark.parametrize("folder", ["slide{n}", "Biopsy 1{n}", "tumor_00{n}", "S19-004{n} HE", "left{n}.svs"])
def test_a_folder_for_each_slide_gives_no_labels(folder, tmp_path):
    names = [f"{folder.format(n=n)}/{m}.png" for n in range(2) for m in range(2)]
    assert all_labels(open_corpus(write_patches(tmp_path, names))) is None


@pytest.mark.parametrize("folder", ["{n}", "G{n}", "0{n}_TUMOR", "grade_{n}"])
def test_a_class_may_have_a_number(folder, tmp_path):
    names = [f"{folder.format(n=n)}/{m}.png" for n in range(2) for m in range(2)]
    assert len(all_labels(open_corpus(write_patches(tmp_path, names))).classes) == 2


def test_held_out_labels_are_never_used_even_in_a_corpus_that_has_them(patches):
    corpus = open_corpus(patches, splits=("train", "val", "test"))
    labels = all_labels(corpus)
    assert len(corpus) == 18 and len(labels.rows) == 16 and all("/train/" in corpus.name(row) for row in labels.rows)


def test_a_manifest_gives_labels_and_patients(tmp_path):
    write_archive(tmp_path, 7, side=256)
    rows = ["P-01,Tumour", "p1,normal", "p2,tumour", "p3,normal", "p4,NA", "p5,rare", ",normal"]
    lines = [f"{number:04}.svs,{row}" for number, row in enumerate(rows)]
    (tmp_path / "cohort.csv").write_text("\n".join(["path,patient_id,Label", *lines]))
    labels = all_labels(open_corpus(tmp_path / "cohort.csv", Settings(tile=256, min_tissue=0)))
    assert labels.classes == ["normal", "tumour"] and labels.rows.tolist() == [0, 1, 2, 3, 6]
    assert labels.groups[0] == labels.groups[1] and labels.kinds == {"patient": 4, "slide": 1}


def test_the_sample_is_the_plain_tiles_less_the_unreadable(patches, tmp_path):
    corpus = open_corpus(shutil.copytree(patches, tmp_path / "copy"))
    (tmp_path / "copy/train/red/3.png").write_text("no picture")
    encoder = SimpleNamespace(size=32, mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7))
    sample = PlainSample.read(corpus, 99, encoder, torch.device("cpu"))
    expected = np.stack([np.asarray(Image.open(corpus.name(tile))) for tile in sample.ids]) / 255
    images = torch.cat(list(sample.batches())).permute(0, 2, 3, 1)
    assert len(sample) == 15 and np.allclose(images, (expected - encoder.mean) / encoder.std, atol=1e-5)


@pytest.mark.parametrize(("tiles", "epochs", "processes"), [(2000, 20, 1), (2000, 5, 1), (10**6, 100, 8)])
def test_measuring_is_a_small_part_of_a_run(tiles, epochs, processes):
    schedule = Schedule(Training("simclr", epochs=epochs), tiles)
    measured = (watch.measurement_count(schedule, processes) + 1) * watch.sample_size(schedule)
    assert measured * processes <= 0.15 * tiles * epochs and watch.measurement_count(schedule, processes) >= 3


def test_a_fall_of_the_rank_from_its_highest_is_a_partial_collapse():
    def history(*values):
        return [{"loss": 1.0}, *({"rank": value, "rank_before": 40} for value in values)]

    assert "from 40 to 12" in partial_collapse(history(30, 12)) and "from 90 to 35" in partial_collapse(history(90, 35))
    assert not partial_collapse(history()) and not partial_collapse(history(12, 30))


class Listener(Observer):
    def __init__(self, stop_at=None):
        self.stop_at, self.warnings, self.latest = stop_at, [], []

    def warn(self, warning):
        self.warnings.append(warning)

    def stepped(self, done, steps, latest):
        self.latest.append(latest)
        if done == self.stop_at:
            raise StoppedError("enough")


@pytest.mark.slow
def test_a_run_logs_what_its_snapshots_hold_and_trains_as_it_would_unwatched(patches, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "measurement_count", lambda *_: 2)
    heard = Listener()
    with pytest.raises(StoppedError):
        train(patches, tmp_path / "run", QUICK_ENCODER, SMALL, hardware=CPU, observer=Listener(stop_at=3))
    watched = train(patches, tmp_path / "run", QUICK_ENCODER, SMALL, hardware=CPU, observer=heard)
    assert train(patches, tmp_path / "run", QUICK_ENCODER, SMALL, hardware=CPU) == watched

    (images,) = PlainSample.read(open_corpus(patches), 16, load_encoder(watched.encoder), torch.device("cpu")).batches()
    ranks = [effective_rank(load_encoder(spec).module(images)) for spec in watched.snapshots.values()]
    with (watched.root / "log.csv").open() as file:
        rows = [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]
    assert [rows[-1]["rank_before"], rows[1]["rank"], rows[3]["rank"]] == pytest.approx(ranks, rel=1e-3)
    assert math.isnan(rows[0]["rank"]) and rows[-1]["knn_before"] == 1
    board = EventAccumulator(str(watched.root / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("knn")] == [0, 2, 4]
    assert [latest["rank"] for latest in heard.latest] == [rows[1]["rank"], rows[3]["rank"]]
    assert "16 training tiles at 32 px" in watched.verdict.text and "are not known" in watched.verdict.text

    monkeypatch.setattr(run, "Watch", lambda *_: None)
    unwatched = train(patches, tmp_path / "unwatched", QUICK_ENCODER, SMALL, hardware=CPU)
    ours, theirs = (load_file(each.encoder.partition("@")[2]) for each in (watched, unwatched))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


class Pixels(torch.nn.Module):
    """Features that tell the classes apart, or else noise."""

    def __init__(self, sees_colour):
        super().__init__()
        self.sees_colour = sees_colour

    def forward(self, images):
        return images.mean((2, 3)) if self.sees_colour else (images - images.mean((2, 3), True))[:, 1, 0]


@pytest.mark.parametrize(
    ("name", "before", "after", "helped"),
    [
        ("patient{}_tile_0", False, True, True),
        ("patient{}_tile_0", True, False, False),
        ("patient{}_tile_0", True, True, None),
        ("{}", False, True, None),  # the slides are not known
        ("{}", True, False, False),
    ],
)
def test_the_verdict_follows_the_encoder(name, before, after, helped, tmp_path):
    names = [f"{'red' if number < 30 else 'b'}/{name.format(number)}.png" for number in range(60)]
    corpus = open_corpus(write_patches(tmp_path, names))
    start = SimpleNamespace(module=Pixels(before), size=32, mean=(0.3,) * 3, std=(1,) * 3)
    trainer = SimpleNamespace(schedule=Schedule(SMALL, 60), device=torch.device("cpu"), dtype=torch.float32)
    trainer.method = SimpleNamespace(encoder=Pixels(after))
    watching = watch.Watch(trainer, start, corpus)
    verdict = watching.verdict(watching.measure())
    assert verdict.helped is helped and ("cannot tell" in verdict.text) == (helped is None)
    watching.labels = None
    assert watching.verdict(watching.measure()).text.startswith(watch.NO_LABELS)


def test_a_run_warns_once_when_its_features_lose_their_rank(patches, tmp_path, monkeypatch):
    ranks = iter([50.0, 40.0, 9.0, 8.0, 7.0])
    monkeypatch.setattr(loop, "measurement_count", lambda *_: 4)
    monkeypatch.setattr(watch, "effective_rank", lambda _: next(ranks))
    heard = Listener()
    finished = train(patches, tmp_path, QUICK_ENCODER, Training("simclr", epochs=1, batch=4, size=32), observer=heard)
    assert [warning.code for warning in heard.warnings] == ["partial-collapse"] and "50 to 9" in heard.warnings[0]
    assert "from 50 to 7" in finished.verdict.text
