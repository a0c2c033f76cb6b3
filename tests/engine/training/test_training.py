"""Whole runs: what they write, how they resume, and what they refuse."""

import csv
import json
import math
import os
import random
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import training_parts
from archives import PATIENCE_S, Faults, job, wait_until, write_archive
from conftest import QUICK_ENCODER, command, needs
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_parts import a_few_steps

from slidewise import probes
from slidewise.engine import Embedder, Hardware, Observer, Runtime, Settings, SlidewiseError, Training, train
from slidewise.engine.core import allocator
from slidewise.engine.core.errors import StoppedError
from slidewise.engine.encoders.load import load_encoder, load_encoders
from slidewise.engine.encoders.snapshots import HEADER_KEY, Seen, patients_seen, write_snapshot
from slidewise.engine.training.data import reader
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.methods import METHODS
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.monitor import collapse
from slidewise.engine.training.runs.start import load_start
from slidewise.engine.training.runs.trainer import Trainer, build_method
from slidewise.engine.training.settings import views_of
from slidewise.engine.workers.worker import Worker
from slidewise.probes.mil.labelled import gather

CPU = Hardware(device="cpu")
SMALL = Training("moco-v2", epochs=2, batch=8, size=32, snapshot_every=1)
TILES = Settings(tile=128)
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("narrow_heads")]


@pytest.fixture(scope="module")
def patches(tmp_path_factory, kidney):
    folder, rng = tmp_path_factory.mktemp("data") / "patches", np.random.default_rng(0)
    for number, (x, y) in enumerate(rng.integers(400, 1000, (40, 2))):
        path = folder / ("train" if number < 32 else "test") / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(kidney[y : y + 64, x : x + 64]).save(path)
    return folder


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("archive"), 3, side=512)


@pytest.fixture(scope="module")
def corpus(archive):
    return open_corpus(archive, TILES)


@pytest.fixture(scope="module")
def finished(patches, tmp_path_factory):
    return train(patches, tmp_path_factory.mktemp("run"), QUICK_ENCODER, SMALL, hardware=CPU)


def weights(run, epoch):
    return load_file(Path(run) / f"snapshots/epoch-{epoch:04d}.safetensors")


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def test_a_run_leaves_snapshots_and_logs(finished):
    start, first, last = map(load_encoder, (QUICK_ENCODER, finished.snapshots[0], finished.encoder))
    assert list(finished.snapshots) == [0, 1, 2] and finished.tiles == 32
    assert start.weights_hash == first.weights_hash != last.weights_hash
    assert (start.size, last.size, len(first.seen.marks), len(last.seen.marks)) == (160, 32, 0, 32)
    with (finished.root / "log.csv").open() as file:
        logged = [float(row["loss"]) for row in csv.DictReader(file)]
    board = EventAccumulator(str(finished.root / "tensorboard")).Reload()
    assert len(logged) == 8 and [event.value for event in board.Scalars("loss")] == pytest.approx(logged)
    assert Image.open(finished.root / "curves.png").width > 500
    assert len(json.loads((finished.root / "seen.json").read_text())[0]["patches"]) == 32


def test_a_snapshot_keeps_its_weights_own_preprocessing(tmp_path, patches):
    run = train(patches, tmp_path, "lunit-bt@random", replace(SMALL, epochs=1, batch=32), hardware=CPU)
    moved = shutil.copy(run.encoder.partition("@")[2], tmp_path / "moved.safetensors")
    assert load_encoder(f"resnet50@{moved}").mean == pytest.approx((0.7032, 0.5361, 0.6610), abs=1e-4)
    with pytest.raises(SlidewiseError, match="snapshot of lunit-bt, another network than resnet18"):
        load_encoder(f"resnet18@{moved}")


def test_the_same_weights_at_two_sizes_cannot_share_a_folder(finished, tmp_path):
    save_file(weights(finished.root, 0), tmp_path / "plain.safetensors")
    assert len(load_encoders([finished.snapshots[0]] * 2)) == 1
    with pytest.raises(SlidewiseError, match=r"another input size \(32 and 160\)"):
        load_encoders([finished.snapshots[0], f"timm:test_resnet@{tmp_path / 'plain.safetensors'}"])


def test_each_snapshot_of_a_continued_run_keeps_its_own_patients(tmp_path):
    start, history = load_encoder(QUICK_ENCODER), {"0": "a", "1": "ab"}
    for name, seen in history.items():
        write_snapshot(tmp_path / name, start.module, start.preset, Seen({c * 16 for c in seen}, set(seen)))
    assert [patients_seen(tmp_path / name) for name in (*history, "gone")] == [{"a"}, {"a", "b"}, set()]


def test_a_full_disk_stops_a_run_that_then_goes_on(finished, patches, tmp_path):
    class Filler(Observer):
        def stepped(self, done, steps, latest):
            if done == 5:
                log = next((tmp_path / "tensorboard").iterdir())
                log.unlink()
                log.symlink_to("/dev/full")

    with pytest.raises(StoppedError, match=r"No space left.*goes on"):
        train(patches, tmp_path, QUICK_ENCODER, SMALL, hardware=CPU, observer=Filler())
    assert same(
        weights(train(patches, tmp_path, QUICK_ENCODER, SMALL, hardware=CPU).root, 2), weights(finished.root, 2)
    )


@pytest.mark.parametrize("encoder", ["resnet18", "swin-t", "ctranspath", "timm:test_vit"])
def test_every_family_takes_crops_of_two_sizes(encoder):
    training = Training("dino", batch=4, size=64)
    start, views = load_start(f"{encoder}@random", training)
    trainer = Trainer(build_method(start, Schedule(training, 8)), torch.device("cpu"))
    images = [torch.randn(2, 3, view.size, view.size) for view in views[:3]]
    assert trainer.step(ViewBatch(torch.arange(2), images), 5)["loss"].isfinite()
    assert all(weight.grad is not None for weight in trainer.method.online.parameters())


class Interrupt(Observer):
    def stepped(self, done, steps, latest):
        if done in (3, 5):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("method", ["swav", "moby", "dino", "dinov2", "srcl"])
def test_ctrl_c_loses_no_step(method, corpus, tmp_path, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    training = Training(method, epochs=2, batch=12, size=32)
    encoder = "timm:test_vit@random" if method == "dinov2" else QUICK_ENCODER
    unbroken = train(corpus, tmp_path / "unbroken", encoder, training, hardware=CPU)
    for done in (3, 5):
        with pytest.raises(KeyboardInterrupt):
            train(corpus, tmp_path / "run", encoder, training, hardware=CPU, observer=Interrupt())
        assert torch.load(tmp_path / "run/checkpoint.pt", mmap=True)["done"] == done
    resumed = train(corpus, tmp_path / "run", encoder, training, hardware=CPU)
    assert same(weights(resumed.root, 2), weights(unbroken.root, 2))
    assert [reading["loss"] for reading in resumed.history] == [reading["loss"] for reading in unbroken.history]


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(finished, patches, tmp_path):
    options = ("--epochs", 2, "--batch", 8, "--size", 32, "--snapshot-every", 1, "--device", "cpu")
    line = command("train", "moco-v2", patches, "--encoder", QUICK_ENCODER, "--out", tmp_path, *options)
    with job([*line, "--checkpoint-every", "0"]) as process:
        wait_until((tmp_path / "checkpoint.pt").exists, "a checkpoint")
        process.kill()
    assert not (tmp_path / "snapshots/epoch-0002.safetensors").exists()
    with job(line) as process:
        out, errors = process.communicate()
    assert process.returncode == 0 and "Resuming" in errors and "epoch-0002.safetensors" in out
    assert same(weights(tmp_path, 2), weights(finished.root, 2)) and not list(tmp_path.rglob("*.tmp"))


def under_torchrun(network, *arguments, fails=False):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with network.job([*launcher, "--master-port=29500", *map(str, arguments)]) as process:
        out, errors = process.communicate(timeout=3 * PATIENCE_S)
    assert (process.returncode != 0) == fails, errors
    return out + errors


def test_two_processes_give_the_loss_and_gradients_of_one(empty_network, tmp_path):
    under_torchrun(empty_network, training_parts.__file__, tmp_path / "two.pt")
    for name, (losses, gradients, buffers) in torch.load(tmp_path / "two.pt").items():
        alone = a_few_steps(**training_parts.UNDER_TORCHRUN[name])
        torch.testing.assert_close(buffers, alone[2], rtol=1e-3, atol=1e-5, msg=name)
        torch.testing.assert_close(losses, alone[0], rtol=1e-4, atol=1e-6, msg=name)
        assert (torch.cat(gradients) - torch.cat(alone[1])).norm() < 1e-3 * torch.cat(alone[1]).norm(), name


def test_the_command_runs_under_torchrun_and_a_failed_slide_costs_no_snapshot(empty_network, archive, tmp_path):
    (tmp_path / "junk.svs").write_text("no slide")
    run = tmp_path / "run"
    options = ("--epochs", 1, "--batch", 16, "--size", 32, "--tile", 128, "--device", "cpu", "--out", run)
    line = command("train", "srcl", archive, tmp_path / "junk.svs", *options, "--encoder", QUICK_ENCODER)
    telling_its_status = ["sh", "-c", '"$@"; echo "rank $RANK exits with $?"', "sh"]
    out = under_torchrun(empty_network, "--no-python", *telling_its_status, *line)
    assert "rank 0 exits with 1" in out and "rank 1 exits with 0" in out
    assert out.count("Trained on 48 tiles") == 1 and json.loads((run / "run.json").read_text())["processes"] == 2
    assert not same(weights(run, 0), weights(run, 1))


ONE_FAILS = """
import time
from torch import distributed as dist
from slidewise.engine.training import ranks

dist.destroy_process_group = dist.barrier  # it waits for the other processes, as it does under NCCL
with ranks.joined("cpu"):
    if ranks.rank():
        raise OSError("this node has lost " + "its disk")
    time.sleep(3600)
"""


def test_an_error_in_one_process_ends_the_job_with_its_message(empty_network):
    out = under_torchrun(empty_network, "--no-python", sys.executable, "-c", ONE_FAILS, fails=True)
    assert "OSError: this node has lost its disk" in out


def test_from_slide_through_cucim_dali_and_faiss_agrees_with_torch(corpus, tmp_path):
    for library in ("cucim", "nvidia.dali", "faiss"):
        needs(library)
    training = Training("srcl", epochs=1, batch=12, size=64, mining_warm_up=0, lr=1e-6)
    chains = {
        "gpu": Hardware(device="cpu", decoder="cucim", augment="dali", search="faiss"),
        "plain": Hardware(device="cpu", decoder="cpu", augment="torch", search="torch"),
    }
    runs = [train(corpus, tmp_path / name, QUICK_ENCODER, training, hardware=chain) for name, chain in chains.items()]
    used = json.loads((runs[0].root / "run.json").read_text())
    assert (used["decoder"], used["augment"]) == ("cucim", "dali")
    assert [reading["positives"] for reading in runs[0].history] == [0, 4, 4, 4]
    theirs, ours = ([reading["loss"] for reading in run.history] for run in runs)
    assert theirs == pytest.approx(ours, rel=0.01)


def test_spatial_neighbours_are_the_positives_of_the_ablation(corpus, patches, tmp_path):
    training = Training("srcl", epochs=1, batch=48, size=32, positives_from="spatial", mining_warm_up=0)
    run = train(corpus, tmp_path / "slides", QUICK_ENCODER, training, hardware=CPU)
    assert run.history[0]["positives"] == (4 * 3 + 12 * 4) / 16  # a corner of a 4 x 4 slide has three
    with pytest.raises(SlidewiseError, match="neighbours need slides"):
        train(patches, tmp_path / "patches", QUICK_ENCODER, replace(training, batch=8), hardware=CPU)


def test_a_probe_names_what_its_encoder_was_trained_on(archive, patches, finished, tmp_path):
    one, two, three = sorted(archive.iterdir())
    (seen := tmp_path / "seen.csv").write_text(f"path,patient_id\n{one},p1\n")
    (every := tmp_path / "all.csv").write_text(f"path,patient_id,label\n{two},p1,a\n{three},p3,b\n")
    run = train(seen, tmp_path / "run", QUICK_ENCODER, replace(SMALL, epochs=1), TILES, CPU)
    assert b"p1" not in Path(run.encoder.partition("@")[2]).read_bytes()[:20_000].partition(b"}}")[0]
    leaky = shutil.copytree(patches, tmp_path / "leaky")
    shutil.copy(leaky / "train/a/0.png", leaky / "test/a/copy.png")
    with Embedder([run.encoder, finished.encoder], Runtime(device="cpu")) as embedder:
        slides = probes.from_store(embedder.embed(every, tmp_path / "slides", TILES).store, every)
        bare = embedder.embed([two, three], tmp_path / "bare", TILES).store  # only the labels name their patients
        stored = probes.from_store(embedder.embed(leaky, tmp_path / "patches").store)
    for data, rows in ((probes.from_store(bare, every), 16), (gather(bare, [every], bare.encoders).dataset, 1)):
        assert [seen.tolist() for seen in data.trained_on.values()] == [[True] * rows + [False] * rows]
    for data, expected in ((slides, ("16 of the 32 tiles", two.stem)), (stored, ("1 of the 9 tiles", "copy.png"))):
        page = probes.evaluate(data, tmp_path / expected[1], [probes.Retrieval(ks=1)], examples=0).report.read_text()
        assert page.count("OVERLAP") == 1 and all(text in page.partition("OVERLAP")[2][:400] for text in expected)


def test_collapse_raises_the_alarm(tmp_path):
    class Listener(Observer):
        def warn(self, message):
            alarms.append(message)

    alarms = []
    (folder := tmp_path / "black").mkdir()
    for number in range(16):
        Image.new("RGB", (40, 40 + number)).save(folder / f"{number}.png")
    run = train(folder, tmp_path / "run", QUICK_ENCODER, SMALL, hardware=CPU, observer=Listener())
    assert len(alarms) == 1 and alarms[0].code == "collapse" and "same output" in run.collapsed
    stuck = [{"epoch": epoch, "loss": math.log(3000), "spread": 0.5} for epoch in (3, 4, 5)]
    assert "stuck at chance" in collapse(stuck, 10, math.log(3000)) and not collapse(stuck, 100, math.log(3000))
    passing = [{"epoch": 4 + step / 10, "loss": 8.1 - 0.01 * step, "spread": 0.5} for step in range(11)]
    assert not collapse(passing, 10, math.log(3000))


def test_a_diverging_run_stops_and_saves_nothing_broken(patches, tmp_path):
    training = Training("dino", epochs=20, batch=4, size=32, lr=100, warm_up=0, snapshot_every=1)
    with pytest.raises(SlidewiseError, match="diverged"):
        train(patches, tmp_path, QUICK_ENCODER, training, hardware=CPU)
    assert all(load_encoder(f"timm:test_resnet@{path}") for path in (tmp_path / "snapshots").iterdir())


def test_a_folder_holds_one_run(finished, patches, tmp_path):
    before = {path: path.read_bytes() for path in finished.root.rglob("*") if path.is_file()}
    assert train(patches, finished.root, QUICK_ENCODER, SMALL, hardware=CPU) == finished
    with pytest.raises(SlidewiseError, match="epochs is 2, not 3"):
        train(patches, finished.root, QUICK_ENCODER, replace(SMALL, epochs=3))
    with pytest.raises(SlidewiseError, match="tiles is 32, not 16"):
        train(patches / "train/a", finished.root, QUICK_ENCODER, SMALL)
    assert before == {path: path.read_bytes() for path in finished.root.rglob("*") if path.is_file()}
    with pytest.raises(SlidewiseError, match="both an input and --out"):
        train(patches, patches, QUICK_ENCODER, SMALL)
    (tmp_path / "log.csv").write_text("mine")
    with pytest.raises(SlidewiseError, match="was not written by `train`"):
        train(patches, tmp_path, QUICK_ENCODER, SMALL)


class AtStep(Observer):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def stepped(self, done, steps, latest):
        if done == self.step:
            self.action()


def test_a_second_job_on_one_folder_is_refused(finished, patches, tmp_path):
    def rival():
        for training in (SMALL, replace(SMALL, method="simclr")):
            with pytest.raises(SlidewiseError, match="Another Slidewise job"):
                train(patches, tmp_path, QUICK_ENCODER, training, hardware=CPU)

    train(patches, tmp_path, QUICK_ENCODER, SMALL, hardware=CPU, observer=AtStep(1, rival))
    assert same(weights(tmp_path, 2), weights(finished.root, 2))


def test_a_run_that_died_before_its_first_checkpoint_takes_a_smaller_batch(finished, patches, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(
            patches, tmp_path, QUICK_ENCODER, replace(SMALL, batch=16), hardware=CPU, observer=AtStep(1, lambda: 1 / 0)
        )
    train(patches, tmp_path, QUICK_ENCODER, SMALL, hardware=CPU)
    assert same(weights(tmp_path, 2), weights(finished.root, 2))
    (tmp_path / "checkpoint.pt").unlink()  # its snapshots still bind the folder
    with pytest.raises(SlidewiseError, match="batch is 8, not 16"):
        train(patches, tmp_path, QUICK_ENCODER, replace(SMALL, batch=16), hardware=CPU)


@pytest.mark.parametrize("kind", ["slides", "patches"])
def test_losing_most_of_the_data_is_a_stop_that_can_be_resumed(kind, patches, tmp_path):
    data, away = tmp_path / "data", tmp_path / "away"
    if kind == "slides":
        write_archive(data, 4, side=512)
    else:
        shutil.copytree(patches / "train/a", data)
    away.mkdir()
    files = sorted(data.iterdir())

    def lose():
        for path in files[len(files) // 4 :]:
            path.rename(away / path.name)

    training = replace(SMALL, epochs=3, snapshot_every=3)
    run = partial(train, data, encoder=QUICK_ENCODER, training=training, settings=TILES, hardware=CPU)
    run(out=tmp_path / "unbroken")
    with pytest.raises(StoppedError, match=r"can no longer be read.*No such file.*goes on from step"):
        run(out=tmp_path / "run", observer=AtStep(2, lose))
    for path in away.iterdir():
        path.rename(data / path.name)
    resumed = run(out=tmp_path / "run")
    assert not resumed.failed and same(weights(tmp_path / "run", 3), weights(tmp_path / "unbroken", 3))


def test_a_slide_that_crashes_its_decoder_is_left_out_and_the_run_goes_on(corpus, tmp_path, monkeypatch):
    faults = Faults(tmp_path / "faults")
    for name, value in faults.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(reader, "Worker", Worker)
    faults.order("0001.segfault")
    run = train(corpus, tmp_path / "run", QUICK_ENCODER, SMALL, hardware=CPU)
    assert run.failed == {"0001": "the process that read it crashed (SIGSEGV)"}
    assert run.history[-1]["epoch"] == 2 and train(corpus, tmp_path / "run", QUICK_ENCODER, SMALL, hardware=CPU) == run


def test_training_leaves_the_callers_process_as_it_was(patches, tmp_path, monkeypatch):
    def process_state():
        flags = (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark)
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
        return flags, handlers, generators, dict(os.environ), torch.initial_seed()

    monkeypatch.setattr(allocator, "_allowed", False)  # a command that ran in this process may have allowed it
    monkeypatch.setattr(allocator, "ctypes", None)  # so any call of mallopt would fail
    with torch.no_grad():
        before = process_state()
        train(patches, tmp_path, QUICK_ENCODER, replace(SMALL, epochs=1), hardware=CPU)
        assert process_state() == before


def test_a_folder_named_testa_is_left_out_unless_the_run_began_with_it(patches, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(patches / "train/a", data / "train")
    shutil.copytree(patches / "test/a", data / "testA")
    training = replace(SMALL, epochs=1)
    assert train(data, tmp_path / "new", QUICK_ENCODER, training, hardware=CPU).tiles == 16
    train(open_corpus(data, splits=("train", "test")), tmp_path / "old", QUICK_ENCODER, training, hardware=CPU)
    assert train(data, tmp_path / "old", QUICK_ENCODER, training, hardware=CPU).tiles == 20


def test_a_run_keeps_its_scale_and_hands_it_to_a_run_that_starts_from_it(archive, tmp_path):
    training = replace(SMALL, epochs=1, batch=24)
    first = train(archive, tmp_path / "first", QUICK_ENCODER, training, TILES, CPU)
    assert train(archive, tmp_path / "first", QUICK_ENCODER, training, hardware=CPU) == first
    assert train(archive, tmp_path / "second", first.encoder, training, hardware=CPU).tiles == first.tiles == 48


def test_a_snapshot_records_its_scale_and_tensorboard_is_optional(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run = train(corpus, tmp_path, QUICK_ENCODER, replace(SMALL, epochs=1, batch=24), hardware=CPU)
    with safe_open(run.encoder.partition("@")[2], "pt") as file:
        assert json.loads(file.metadata()[HEADER_KEY])["trained_at"] == {"mpp": 0.5, "tile": 128}
    assert (tmp_path / "log.csv").exists() and not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize("options", [{"positives": 0}, {"positives_from": "spatial"}])
def test_srcl_makes_no_third_view_unless_it_mines(options, corpus, tmp_path, monkeypatch):
    training = Training("srcl", epochs=1, batch=24, size=32, mining_warm_up=0, **options)
    assert (len(training.views(32)), len(Training("srcl").views(32))) == (2, 3)
    train(corpus, tmp_path / "two", QUICK_ENCODER, training, hardware=CPU)
    monkeypatch.setattr(Training, "views", lambda self, size: views_of("srcl", size))
    train(corpus, tmp_path / "three", QUICK_ENCODER, training, hardware=CPU)
    assert same(weights(tmp_path / "two", 1), weights(tmp_path / "three", 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Training("simclr", epochs=2.5), "epochs must be a whole number"),
        (lambda: Training("simclr", positives=2), "a setting of srcl"),
        (lambda: Hardware(compile="false"), "compile must be true or false"),
    ],
)
def test_wrong_settings_are_named(make, message):
    with pytest.raises(SlidewiseError, match=message):
        make()


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_gives_the_losses_of_a_cpu(method):
    expected = a_few_steps(method)[0]
    torch.testing.assert_close(a_few_steps(method, "cuda")[0], expected, rtol=5e-3, atol=1e-3)
    torch.testing.assert_close(a_few_steps(method, "cuda", "auto")[0], expected, rtol=0.05, atol=0.02)
