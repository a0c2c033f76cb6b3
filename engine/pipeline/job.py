"""One source, from its file to its feature files. This is the pipeline; every way of running calls it."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import compress
from typing import Any

import numpy as np

from slidewise.engine.core.atomic import remove, write_atomically
from slidewise.engine.core.errors import SlideError
from slidewise.engine.encoders.agreement import DOUBTFUL_COSINE, Agreement, sampled_tiles
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.encoders.snapshots import Seen
from slidewise.engine.encoders.spec import absolute_spec
from slidewise.engine.inputs.fingerprint import patch_fingerprint
from slidewise.engine.pipeline.batches import Batch, ahead, patch_batches, slide_batches
from slidewise.engine.pipeline.choose import DecoderChooser
from slidewise.engine.pipeline.decoders import CpuDecoder, Decoder
from slidewise.engine.pipeline.runner import Runner, Work
from slidewise.engine.pipeline.stopwatch import Stopwatch
from slidewise.engine.pipeline.task import OnProgress, Outcome, Task
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import read_patch, to_srgb
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.layout import coords_attributes
from slidewise.engine.store.writer import FeatureWriter
from slidewise.engine.tissue.overlay import draw_overlay
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.scale import choose_level, resolve_scale
from slidewise.engine.tissue.tiling import tile_slide

MAX_DROPPED_SHARE = 0.1
ONE_CHUNK_TILES = 9  # so many tiles can touch one broken chunk, which alone does not fail a small slide
LIBRARIES = ("slidewise", "torch", "timm", "tifffile", "imagecodecs", "simplejpeg", "openslide-bin")


def encoder_identity(encoder: Encoder) -> dict[str, Any]:
    facts = {"architecture": encoder.architecture, "weights_hash": encoder.weights_hash, "input_size": encoder.size}
    return facts | {"interpolation": encoder.interpolation, "mean": list(encoder.mean), "std": list(encoder.std)}


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


@dataclass
class Job:
    task: Task
    encoders: dict[str, Encoder]
    runner: Runner
    chooser: DecoderChooser
    on_progress: OnProgress
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def run(self) -> Outcome:
        try:
            with ExitStack() as self.resources:
                return self.embed_patches() if self.task.source.patches else self.embed_slide()
        except SlideError as error:
            return Outcome("failed", str(error))

    def embed_slide(self) -> Outcome:
        source, request = self.task.source, self.task.request
        with self.stopwatch("open"):
            slide = self.resources.enter_context(open_slide(*source.files))
            scale = resolve_scale(slide.scale, source.mpp, request.slide_mpp)
        number = choose_level(slide, scale, request.settings.mpp)
        overview = read_overview(slide, scale, number, self.map_blocks)
        with self.stopwatch("tissue"):
            tiling = tile_slide(slide, scale, overview, request.settings, source.mask, number)
        grid, level = tiling.grid, slide.levels[number]
        overlay = self.task.store.overlay_path(source.id)
        if tiling.why_empty:
            write_atomically(overlay, draw_overlay(tiling, np.zeros(0, bool)))
            self.remove_replaced()
            return Outcome(
                "empty",
                tiling.why_empty,
                doubts=list(tiling.doubts),
                mpp_source=scale.source,
                seconds=self.stopwatch.seconds,
            )

        profile = slide.icc_profile if request.settings.icc else None
        cpu = CpuDecoder(lambda index: to_srgb(level.read(index), profile))
        decoder = cpu if profile else self.chooser.choose(slide, grid, cpu)
        kept = self.encode(slide_batches(level, grid, self.runner.batch), decoder, len(grid))
        with self.stopwatch("write"):
            write_atomically(overlay, draw_overlay(tiling, ~kept))
            doubts = [*tiling.doubts, *self.lossy_doubts()]
            doubts += check_dropped(kept, "tiles", next(iter(cpu.broken.values()), ""))
            places, attributes = coords_attributes(source.id, slide, scale, grid, request.settings)
            facts = {
                "format": slide.format,
                "slide_mpp": list(scale.mpp),
                "mpp_source": scale.source,
                "stated_scale": slide.scale.raw,
                "mask": self.task.mask_fingerprint,
                "removed_mm2": tiling.removed_mm2,
                "icc": {"present": slide.icc_profile is not None, "applied": profile is not None},
            }
            self.publish(
                "coords", grid.coords, kept, places, attributes, facts | {"decoder": decoder.name, "doubts": doubts}
            )
        return self.done(kept, doubts, scale.source)

    def embed_patches(self) -> Outcome:
        source, files = self.task.source, self.task.source.files
        cpu = CpuDecoder(lambda index: read_patch(files[index], self.task.request.settings.icc))
        kept = self.encode(patch_batches(len(files), self.runner.batch), cpu, len(files))
        with self.stopwatch("write"):
            causes = [f"{source.patches[index]}: {why}" for index, why in sorted(cpu.broken.items())]
            doubts = self.lossy_doubts() + check_dropped(kept, "patches", "; ".join(causes[:5]))
            paths = np.array([os.fsencode(name) for name in source.patches], object)
            self.publish("paths", paths, kept, {}, {}, {"format": "patches", "decoder": cpu.name, "doubts": doubts})
        return self.done(kept, doubts)

    def done(self, kept: np.ndarray, doubts: list[str], mpp_source: str | None = None) -> Outcome:
        tiles, dropped = int(kept.sum()), int((~kept).sum())
        return Outcome("done", None, tiles, dropped, doubts, mpp_source, self.stopwatch.seconds, self.agreement)

    def lossy_doubts(self) -> list[str]:
        precision = self.task.request.settings.precision
        far = {name: found for name, found in self.agreement.items() if found.worst < DOUBTFUL_COSINE}
        return [f"{precision} is coarse for {name} here: {found}" for name, found in far.items()]

    def encode(self, batches: Iterable[Batch], decoder: Decoder, total: int) -> np.ndarray:
        """Hand the features to the writers. Returns (total,) bool: which tiles could be read."""
        self.writers, self.precisions = {}, {name: set[str]() for name in self.task.encoders}
        for name in self.task.encoders:
            path = self.task.store.features_path(name, self.task.source.id)
            writer = FeatureWriter(path, self.encoders[name].width, self.task.request.settings.dtype)
            self.writers[name] = self.resources.enter_context(closing(writer))
        kept, done = np.zeros(total, bool), 0
        self.on_progress(done, total)
        precision, cosines = self.task.request.settings.precision, {name: list[float]() for name in self.writers}
        work = Work(batches, decoder, self.task.encoders, self.stopwatch, precision, sampled_tiles(total))
        with closing(self.runner.encode(work)) as results:
            for encoded in results:
                with self.stopwatch("write"):
                    for name, features in encoded.features.items():
                        self.writers[name].append(features)
                        self.precisions[name].add(encoded.precision[name])
                        cosines[name] += encoded.cosines.get(name, [])
                kept[done : done + len(encoded.readable)] = encoded.readable
                done += len(encoded.readable)
                self.on_progress(done, total)
        self.agreement = {name: Agreement.of(found) for name, found in cosines.items() if found}
        return kept

    def publish(
        self, dataset: str, places: np.ndarray, kept: np.ndarray, place_attributes: dict, attributes: dict, facts: dict
    ) -> None:
        task = self.task
        for name, writer in self.writers.items():
            encoder = self.encoders[name]
            identity = task.request.identity(encoder_identity(encoder))
            task.store.check_settings(name, identity)  # another job may have started this folder meanwhile
            if writer.path.exists() and not task.request.overwrite:
                if problem := task.mismatch(SlideFeatures(writer.path, task.source.id).provenance):
                    raise SlideError(f"another job stored it meanwhile, and {problem}")
                continue
            provenance = {
                "fingerprint": task.fingerprint,
                "tiles": int(kept.sum()),
                "dropped": int((~kept).sum()),
                **facts,
                "encoder": name,
                "spec": absolute_spec(encoder.spec),
                "weights_hash": encoder.weights_hash,
                **({"trained_on": seen} if (seen := self.trained_on(encoder.seen, kept)) else {}),
                "settings": identity,
                "precision": " and ".join(sorted(self.precisions[name])),
                **({"cosine_to_float32": asdict(self.agreement[name])} if name in self.agreement else {}),
                "device": self.runner.device.type,
                "batch": self.runner.batch,
                "versions": versions(),
            }
            about_encoder = {
                "input_size": encoder.size,
                "interpolation": encoder.interpolation,
                "provenance": json.dumps(provenance),
            }
            writer.publish(dataset, places[kept], place_attributes, attributes | about_encoder)

    def trained_on(self, seen: Seen, kept: np.ndarray) -> bool | list[int]:
        """Whether the encoder's training saw this slide or its patient; of patches, which rows it saw."""
        source = self.task.source
        if whole := seen.holds(self.task.fingerprint, source.patient):
            return whole
        files = compress(source.files, kept) if source.patches and seen.marks else ()
        return [row for row, file in enumerate(files) if seen.holds(patch_fingerprint(file) or "")]

    def remove_replaced(self) -> None:
        """A slide that was replaced by one without tissue keeps no features."""
        for name in self.task.encoders if self.task.request.overwrite else ():
            remove(self.task.store.features_path(name, self.task.source.id))

    def map_blocks(self, function: Callable, blocks: Iterable) -> None:
        """Read an overview on all cores, a few blocks at a time, so that other slides' batches get in between."""

        def timed(block: object) -> None:
            with self.stopwatch("tissue"):
                function(block)

        with self.runner.submitting() as submit:
            for future in ahead((submit(timed, block) for block in blocks), self.runner.threads):
                future.result()
                self.on_progress(0, 0)


def check_dropped(kept: np.ndarray, things: str, why: str) -> list[str]:
    """A doubt to record if some could not be read, and an error if too many could not."""
    dropped = int((~kept).sum())
    message = f"{dropped:,} of its {len(kept):,} {things} could not be read ({why})"
    if dropped > max(MAX_DROPPED_SHARE * len(kept), min(ONE_CHUNK_TILES, len(kept) // 2)):
        raise SlideError(f"it is damaged: {message}, and the limit is {MAX_DROPPED_SHARE:.0%}")
    return [message] if dropped else []
