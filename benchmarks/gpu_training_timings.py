"""The steps of `gpu_training` that time `train` beside its baseline, and those that prepare for them."""

import math
from pathlib import Path

import torch

from benchmarks import plain_training
from benchmarks.augmenting import export
from benchmarks.contenders import repeat_rate
from benchmarks.gpu_case import TINY, Case, of_kind
from benchmarks.gpu_training_case import TIMED, TRAINING_KIND, sizes_of
from benchmarks.gpu_training_checks import Watcher, back_ends_of, record_profile
from benchmarks.schedule import record, skip
from slidewise.engine import Hardware, Training
from slidewise.engine.training.data.corpus import Corpus, open_corpus
from slidewise.engine.training.memory_bank import MemoryBank
from slidewise.engine.training.methods import moco_v3, srcl
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.monitor import LOG_ENTRIES
from slidewise.engine.training.runs.start import load_start
from slidewise.engine.training.runs.trainer import Trainer, build_method
from slidewise.kernels.topk import choose_search, faiss_problem

PROFILED_STEPS = 3
READY = "ready"


def setup(case: Case, method: str, tiles: int) -> tuple[str, Training]:
    """The run is of such a length that it takes a reading every `sizes.steps` steps."""
    sizes = sizes_of(case)
    own = {"mining_warm_up": 0} if method == "srcl" else {}
    epochs = math.ceil(LOG_ENTRIES * sizes.steps / (tiles // sizes.batch))
    return TINY if case.rehearse else TIMED[method], Training(
        method, epochs=epochs, batch=sizes.batch, size=sizes.view_px, **own
    )


def corpus_of(case: Case) -> Corpus:
    folder = case.bench("timed").folder
    return open_corpus(sorted(folder.glob("*.svs")), cache=folder / "tiles")


def make_slides(case: dict) -> None:
    """Enough for the timed and the profiled steps to lie within one epoch, and some of their tiles as patch files."""
    this = Case(**case)
    bench = this.bench("timed")
    sizes = sizes_of(this)
    of_kind(bench, TRAINING_KIND, sizes.slide_tiles)
    copies = math.ceil((3 * sizes.steps + PROFILED_STEPS) * sizes.batch / len(corpus_of(this)))
    of_kind(bench, TRAINING_KIND, sizes.slide_tiles, copies)
    corpus = corpus_of(this)
    patches = export(corpus, bench.folder / "patches", TRAINING_KIND.split()[1])
    (bench.folder / READY).touch()
    counts = {"slides": copies, "tiles": len(corpus), "patches": len(list(patches.iterdir()))}
    record(TRAINING_KIND, **counts, tissue="real" if bench.tissue_slide else "synthetic")


def compile_graph(method: str, graph: str, case: dict) -> None:
    """Fill the compiler's cache with one pass of the backbone, called as the method calls it."""
    this = Case(**case)
    batch = sizes_of(this).batch
    encoder, training = setup(this, method, batch)
    start, views = load_start(encoder, training)
    trainer = Trainer(build_method(start, Schedule(training, batch)), torch.device(this.device))
    torch.backends.cudnn.benchmark = False  # its findings are not kept, and its trials would crowd the card
    images = [
        torch.randn(batch, view.size, view.size, 3, device=this.device, dtype=trainer.dtype).permute(0, 3, 1, 2)
        for view in (views[2:] if graph == "local" else views[:2])
    ]
    if graph == "target":
        trainer.method.key(images[0]).cpu()
    elif graph == "online":
        trainer.method.online(images[0]).sum().backward()
    else:
        trainer.method.online.of_crops(images)[0].sum().backward()


def top_s(case: Case, training: Training) -> None:
    """The search of a full bank, with the exclusion of each tile's own entries. It is waited for every time."""
    device = torch.device(case.device)
    entries = 1024 if case.rehearse else srcl.BANK
    bank = MemoryBank(entries, entries, training.batch, moco_v3.WIDTH).to(device)
    search = choose_search("auto", device)
    queries = bank.rows[: training.batch].clone()
    ids = torch.arange(training.batch, device=device)

    def once() -> int:
        bank.nearest(queries, ids, training.positives, entries, search)
        torch.get_device_module(device).synchronize()
        return 1

    seconds = 1 / repeat_rate(once, seconds=case.sizes.timed_s)
    record("top-S search", seconds=seconds, entries=entries, backend="torch" if faiss_problem(device) else "FAISS")


def side_by_side(method: str, case: dict) -> None:
    """Ours is `train` itself, by its own second reading. The first covers the compiling."""
    this = Case(**case)
    folder = this.bench("timed").folder
    out = Path(this.folder, f"run-{method}")
    sizes = sizes_of(this)
    if not (folder / READY).exists():
        skip("the slides were not made")
    corpus = corpus_of(this)
    encoder, training = setup(this, method, len(corpus))
    if method == "srcl":
        top_s(this, training)
    plain = plain_training.time_steps(folder / "patches", encoder, training, len(corpus), this.device, sizes.steps // 2)
    record(f"{method}, baseline", **plain)

    class Timer(Watcher):
        def measured(self) -> None:
            first, timed = self.readings
            rates = {"step_s": training.batch / timed["tiles_per_s"], "tiles_per_s": timed["tiles_per_s"]}
            losses = {"first_loss": first["loss"], "loss": timed["loss"]}
            record(method, **rates, waiting=timed["waiting"], **losses, encoder=encoder, **back_ends_of(out))

    profile = Timer(this.device, 2, PROFILED_STEPS).watch(
        corpus, out, encoder, training, hardware=Hardware(device=this.device)
    )
    record_profile(f"{method}, profile", profile, this, PROFILED_STEPS * training.batch * 3 * corpus.settings.tile**2)
