"""A run that cannot fit in memory is refused, and no other is."""

import re
from dataclasses import replace

import pytest
import torch
from conftest import QUICK_ENCODER

from slidewise.engine import Hardware, SlidewiseError, Training, train
from slidewise.engine.core import quota
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.methods import METHODS
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs import memory
from slidewise.engine.training.runs.footprint import LiveBytes, step_footprint
from slidewise.engine.training.runs.memory import MemoryCheck, Need, Room, room_on
from slidewise.engine.training.runs.run import check_run
from slidewise.engine.training.runs.start import load_start
from slidewise.engine.training.runs.trainer import build_method

CPU = torch.device("cpu")
LARGE = Training("simclr", batch=65_536, size=1024, defaults="published")
pytestmark = pytest.mark.usefixtures("narrow_heads")


def footprint(training, dtype=torch.float32, encoder=QUICK_ENCODER):
    return step_footprint(load_start(encoder, training)[0], Schedule(training, 64), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_can_be_estimated(method):
    encoder = "timm:test_vit@random" if method == "dinov2" else QUICK_ENCODER
    assert min(footprint(Training(method, batch=4, size=32, defaults="adapting"), encoder=encoder)) > 0


def test_the_estimate_is_that_of_a_real_step_and_follows_the_settings():
    training = replace(LARGE, batch=16, size=96)
    start, views = load_start(QUICK_ENCODER, training)
    with torch.random.fork_rng([]):
        method = build_method(start, Schedule(training, 64))
    with LiveBytes() as live:
        method(ViewBatch(torch.arange(16), [torch.ones(16, 3, 96, 96) for _ in views]), 0).backward()
    state = torch.get_rng_state()
    whole = footprint(training)
    assert whole.passing == pytest.approx(live.peak, rel=0.1) and torch.equal(torch.get_rng_state(), state)
    assert footprint(training, torch.bfloat16).passing < 0.7 * whole.passing
    assert footprint(replace(training, freeze=3)).passing < 0.7 * whole.passing


def test_gradient_checkpointing_lowers_the_estimate():
    training = replace(LARGE, batch=16, size=160)
    start, _ = load_start("timm:test_vit@random", training)
    plain, recomputed = (
        MemoryCheck(start, Hardware(gradient_checkpointing=choice), CPU, False).need(training, 64).least
        for choice in (False, True)
    )
    assert recomputed - memory.LEAST_OVERHEAD < 0.6 * (plain - memory.LEAST_OVERHEAD)


def test_a_method_that_reads_its_values_is_not_refused(tmp_path):
    class Reading(METHODS["simclr"]):
        def forward(self, batch, step):
            return super().forward(batch, step) * batch.views[0].mean().item()

    assert check_run(tmp_path, QUICK_ENCODER, replace(LARGE, method=Reading), Hardware(), CPU)


def test_a_run_is_refused_before_its_inputs_are_read_with_a_batch_that_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1900")
    training = replace(LARGE, batch=4096, size=128)
    with pytest.raises(SlidewiseError, match=r"Slurm gave this job 2.0 GB. --batch \d+ would fit") as refusal:
        train(tmp_path / "no slides", tmp_path / "run", QUICK_ENCODER, training, hardware=Hardware(device="cpu"))
    batch = int(re.search(r"--batch (\d+)", str(refusal.value))[1])
    check = MemoryCheck(load_start(QUICK_ENCODER, training)[0], Hardware(), CPU, has_begun=False)
    assert batch >= 16 and check.plan(replace(training, batch=batch), 10_000).warning is None


@pytest.mark.parametrize(
    ("limit", "free", "outcome"),
    [(99, 99, "recycles"), (99, 13, "fits"), (99, 5, "warns"), (11, 11, "warns"), (9, 9, "refused")],
)
def test_only_what_can_never_fit_is_refused(limit, free, outcome, monkeypatch):
    monkeypatch.setattr(memory, "room_on", lambda _: Room(limit * 1e9, free * 1e9, "it has"))
    monkeypatch.setattr(MemoryCheck, "need", lambda *_: Need(10e9, 12e9, 25e9))
    check = MemoryCheck(load_start(QUICK_ENCODER, LARGE)[0], Hardware(), CPU, has_begun=True)
    if outcome == "refused":
        with pytest.raises(SlidewiseError, match=r"about 12.0 GB of memory, and it has 9.0 GB.*keeps its batch"):
            check.plan(LARGE, 10**6)
    else:
        plan = check.plan(LARGE, 10**6)
        assert (plan.recycles, bool(plan.warning)) == (outcome == "recycles", outcome == "warns")


def test_a_finished_run_needs_no_memory(real_data, tmp_path, monkeypatch):
    arguments = (real_data / "kidney/capsule", tmp_path, QUICK_ENCODER, Training("simclr", epochs=1, batch=16, size=32))
    finished = train(*arguments)
    monkeypatch.setattr(memory, "room_on", lambda _: Room(1, 1, "it has"))
    assert train(*arguments) == finished


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000", "memory/memory.limit_in_bytes": str(2**63)}),
    ],
)
def test_a_control_groups_limit_counts(line, files, tmp_path, monkeypatch):
    for name, text in {"own": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(quota, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(quota, "GROUPS", tmp_path)
    assert room_on(CPU) == Room(1000, 1000, "this job or container may use")


def test_slurm_may_count_by_core_or_give_the_whole_node(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert "Slurm" not in room_on(CPU).whose
    monkeypatch.delenv("SLURM_MEM_PER_NODE")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert room_on(CPU).limit == 300 * 2**20
