"""One source, from its file to its feature files. This is the pipeline; every way of running calls it."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import numpy as np

from slidewise.engine.core.atomic import remove, write_atomically
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.settings import LOSSY
from slidewise.engine.encoders.agreement import CHECKING, MEASURING, Agreement, sampled_tiles
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.inputs.fingerprint import patch_fingerprint
from slidewise.engine.pipeline.batches import Batch, ahead, patch_batches, slide_batches
from slidewise.engine.pipeline.choose import DecoderChooser
from slidewise.engine.pipeline.decoders import CpuDecoder, Decoder
from slidewise.engine.pipeline.provenance import (
    Contents,
    Tally,
    check_dropped,
    provenance_of,
    slide_facts,
)
from slidewise.engine.pipeline.runner import Runner, Stopwatch, Work
from slidewise.engine.pipeline.task import OnProgress, Outcome, Task
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import read_patch, to_srgb
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.layout import coords_attributes, has_same_tiles, stored_grid
from slidewise.engine.store.parts import unchanged_rows
from slidewise.engine.store.records import merged_doubts, stored_doubts
from slidewise.engine.store.writer import FeatureWriter
from slidewise.engine.tissue import quality
from slidewise.engine.tissue.overlay import draw_overlay
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.scale import Scale, choose_level, resolve_scale
from slidewise.engine.tissue.tiling import Tiling, tile_slide

NAMED_PATCHES = 5  # of those that cannot be read
Outputs = Mapping[str, FeatureWriter | list[np.ndarray]]  # where each encoder's features go, batch by batch


@dataclass
class Job:
    """Does one task, inside a worker process that has loaded `encoders`."""

    task: Task
    encoders: dict[str, Encoder]
    runner: Runner
    chooser: DecoderChooser
    on_progress: OnProgress
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    resources: ExitStack = field(default_factory=ExitStack)  # the open slide, and the writers
    writers: dict[str, FeatureWriter] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # of a decoder or a precision that could not be used

    def run(self) -> Outcome:
        """Embed the source. A fault of the source's own is an outcome, not an error."""
        try:
            with self.resources:
                return self.embed_patches() if self.task.source.patches else self.embed_slide()
        except SlideError as error:
            return Outcome("failed", str(error))

    def embed_slide(self) -> Outcome:
        """Open the slide, find its tissue, lay its tiles, and embed them."""
        source = self.task.source
        request = self.task.request
        with self.stopwatch("open"):
            slide = self.resources.enter_context(open_slide(*source.files))
            scale = resolve_scale(slide.scale, source.mpp, request.slide_mpp)
        level = choose_level(slide, scale, request.settings.mpp)
        overview = read_overview(slide, scale, level, self._map_blocks)
        with self.stopwatch("tissue"):
            tiling = tile_slide(slide, scale, overview, request.settings, source.mask, level, source.regions)
        if tiling.why_empty and not self.task.tiles_from:
            return self._empty(tiling, scale)

        same_tiles = []
        if request.retile:
            same_tiles = [name for name, file in self._stored_files().items() if has_same_tiles(file, tiling.grid)]
            self.task = replace(self.task, encoders=[name for name in self.task.encoders if name not in same_tiles])
        outcome = self.embed_tiles(slide, scale, tiling) if self.task.encoders else Outcome("done")
        return replace(outcome, mpp_source=scale.source, same_tiles=same_tiles)

    def embed_tiles(self, slide: Slide, scale: Scale, tiling: Tiling) -> Outcome:
        """Encode the slide's tiles, and write its overlay and its feature files."""
        task = self.task
        settings = task.request.settings
        # An encoder that joins a slide takes the tiles that the others have, even if today's rule would choose others.
        earlier = self._stored_file(task.tiles_from) if task.tiles_from else None
        grid = stored_grid(earlier, tiling.grid, slide) if earlier else tiling.grid

        level = slide.levels[grid.level]
        profile = slide.icc_profile if settings.icc else None
        cpu = CpuDecoder(lambda index: to_srgb(level.read(index), profile))
        decoder = cpu if profile else self.chooser.choose(slide, grid, cpu, self.notes)
        self._open_writers()
        work = replace(self._work(decoder, len(grid)), scoring=True, glass=tiling.glass)
        tally = self.encode(work, partial(slide_batches, level, grid, self.runner.batch), len(grid), self.writers)

        with self.stopwatch("write"):
            if not earlier:
                write_atomically(task.store.overlay_path(task.source.id), draw_overlay(tiling, ~tally.kept))
            damage = check_dropped(tally.kept, "tiles", next(iter(cpu.broken.values()), ""))
            scores = np.concatenate(tally.scores)
            blur = quality.focus_warning(scores, settings.tile * settings.mpp)
            found = [*tally.lossy_doubts(settings.precision), *filter(None, [blur]), *damage]
            place_attributes, attributes = coords_attributes(task.source.id, slide, scale, grid, settings)
            contents = Contents(
                dataset="coords",
                places=grid.coords[tally.kept],
                columns={"tissue_share": scores[:, quality.TISSUE], "focus": scores[:, quality.FOCUS]},
                dropped=int((~tally.kept).sum()),
                doubts=merged_doubts([stored_doubts(earlier.provenance) if earlier else tiling.doubts, found]),
                facts=slide_facts(task, slide, scale, tiling) | {"decoder": decoder.name},
                place_attributes=place_attributes,
                attributes=attributes,
            )
            self.publish(contents.on_tiles_of(earlier, tally.kept) if earlier else contents, tally)
        return self._done(tally)

    def embed_patches(self) -> Outcome:
        """Embed one part of a folder of patches. Patches that are stored and have not changed keep their rows."""
        source = self.task.source
        files = source.files
        with self.stopwatch("open"):
            marks = [patch_fingerprint(file) for file in files]
            features, known, stored = self._stored_rows(marks)
        new = np.flatnonzero(~known)
        cpu = CpuDecoder(lambda index: read_patch(files[new[index]], self.task.request.settings.icc))
        fresh: dict[str, list[np.ndarray]] = {name: [] for name in self.task.encoders}
        self._open_writers()
        batches = partial(patch_batches, len(new), self.runner.batch)
        tally = self.encode(self._work(cpu, len(new)), batches, len(new), fresh)

        with self.stopwatch("write"):
            kept = known.copy()
            kept[new] = tally.kept
            causes = [f"{source.patches[new[index]]}: {why}" for index, why in sorted(cpu.broken.items())]
            damage = check_dropped(kept, "patches", "; ".join(causes[:NAMED_PATCHES]))
            for name, writer in self.writers.items():
                if fresh[name]:
                    features[name][new[tally.kept]] = np.concatenate(fresh[name])
                writer.append(features[name][kept])
                if known.any():
                    tally.add_stored(name, stored[name].provenance)
            contents = Contents(
                dataset="paths",
                places=np.array([os.fsencode(name) for name in compress(source.patches, kept)], object),
                columns={"fingerprints": np.array([mark or "" for mark in compress(marks, kept)], "S16")},
                dropped=int((~kept).sum()),
                doubts=[*tally.lossy_doubts(self.task.request.settings.precision), *damage],
                facts={"format": "patches", "decoder": cpu.name, "unreadable": list(compress(source.patches, ~kept))},
            )
            self.publish(contents, tally)
        return self._done(tally)

    def encode(self, work: Work, batches: Callable[[], Iterable[Batch]], total: int, outputs: Outputs) -> Tally:
        """Encode `total` tiles into `outputs`. Where `auto` fails its check, encode them again in float32."""
        tally = self._encode_once(replace(work, batches=batches()), total, outputs, self.on_progress)
        failed = [name for name in work.encoders if tally.distrusts_int16(name)]
        if not failed:
            return tally

        for name in failed:
            outputs[name].clear()
            found = tally.agreement.pop(name, None)
            if found:
                reason = f"int16 kept a cosine of only {found.worst:.6f} to it"
            else:
                reason = "the tiles on which int16 is checked could not be read"
            self.notes.append(f"{name} was redone in float32, because {reason}.")
        strict = replace(work, batches=batches(), encoders=failed, precision="float32", scoring=False)
        again = self._encode_once(strict, total, outputs, lambda *_: self.on_progress(total, total))
        if not np.array_equal(again.kept, tally.kept):
            raise SlideError("it was read twice, and other tiles were unreadable the second time")
        tally.precisions.update(again.precisions)
        return tally

    def _encode_once(self, work: Work, total: int, outputs: Outputs, on_progress: OnProgress) -> Tally:
        tally = Tally(np.zeros(total, bool))
        cosines: dict[str, list[float]] = {name: [] for name in work.encoders}
        done = 0
        on_progress(done, total)
        with closing(self.runner.encode(work)) as results:
            for encoded in results:
                with self.stopwatch("write"):
                    for name, features in encoded.features.items():
                        outputs[name].append(features)
                        tally.precisions[name].add(encoded.precision[name])
                        cosines[name] += encoded.cosines.get(name, [])
                if encoded.scores is not None:
                    tally.scores.append(encoded.scores)
                tally.kept[done : done + len(encoded.readable)] = encoded.readable
                done += len(encoded.readable)
                on_progress(done, total)
        tally.agreement = {name: Agreement.of(found) for name, found in cosines.items() if found}
        return tally

    def publish(self, contents: Contents, tally: Tally) -> None:
        """Write every encoder's file, and only then give them their names, so that a slide's files change together."""
        task = self.task
        with ExitStack() as files:
            for name, writer in self.writers.items():
                encoder = self.encoders[name]
                identity = task.request.identity(encoder.identity())
                task.store.check_settings(name, identity)  # another job may have started this folder meanwhile
                if writer.path.exists() and not self._may_replace(name):
                    continue
                provenance = provenance_of(task, encoder, identity, contents, tally, self.runner)
                attributes = contents.attributes | {
                    "input_size": encoder.size,
                    "interpolation": encoder.interpolation,
                    "provenance": json.dumps(provenance),
                }
                datasets = (contents.dataset, contents.places, contents.place_attributes, attributes, contents.columns)
                files.enter_context(writer.publishing(*datasets))

    def _may_replace(self, name: str) -> bool:
        """Whether this encoder's stored file is to be replaced. If not, another job has just done the same work."""
        task = self.task
        if task.request.overwrite or task.request.retile:
            return True
        problem = task.mismatch(self._stored_file(name).provenance)
        if problem and not task.shrunk:
            raise SlideError(f"another job stored it meanwhile, and {problem}")
        if problem:
            task.store.keep_a_copy(name, task.source.id)
        return bool(problem)

    def _empty(self, tiling: Tiling, scale: Scale) -> Outcome:
        """A slide without tissue keeps no features in use, whatever it had before."""
        task = self.task
        write_atomically(task.store.overlay_path(task.source.id), draw_overlay(tiling, np.zeros(0, bool)))
        if task.request.retile:
            for name in self._stored_files():
                task.store.keep_a_copy(name, task.source.id)
        if task.request.retile or task.request.overwrite:
            remove(*(task.store.features_path(name, task.source.id) for name in task.encoders))
        doubts = list(tiling.doubts)
        return Outcome(
            "empty", tiling.why_empty, doubts=doubts, mpp_source=scale.source, seconds=self.stopwatch.seconds
        )

    def _done(self, tally: Tally) -> Outcome:
        note = f"{self.task.source.id}: {' '.join(self.notes)}" if self.notes else None
        tiles = int(tally.kept.sum())
        return Outcome("done", tiles=tiles, seconds=self.stopwatch.seconds, agreement=tally.agreement, note=note)

    def _work(self, decoder: Decoder, total: int) -> Work:
        """The work on `total` tiles, still without its batches."""
        precision = self.task.request.settings.precision
        sampled = sampled_tiles(total, MEASURING if precision in LOSSY else CHECKING)
        return Work((), decoder, self.task.encoders, self.stopwatch, precision, sampled, notes=self.notes)

    def _open_writers(self) -> None:
        for name in self.task.encoders:
            path = self.task.store.features_path(name, self.task.source.id)
            writer = FeatureWriter(path, self.encoders[name].width, self.task.request.settings.dtype)
            self.writers[name] = self.resources.enter_context(closing(writer))

    def _stored_file(self, name: str) -> SlideFeatures:
        return SlideFeatures(self.task.store.features_path(name, self.task.source.id), self.task.source.id)

    def _stored_files(self) -> dict[str, SlideFeatures]:
        """The readable files that the task's encoders already have for this source."""
        files = {}
        for name in self.task.encoders:
            with suppress(SlidewiseError):
                files[name] = self._stored_file(name)
        return files

    def _stored_rows(
        self, marks: list[str | None]
    ) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, SlideFeatures]]:
        """By encoder, (N, D) with the stored rows filled in; (N,) bool, the patches that all have; and their files."""
        stored = self._stored_files()
        features = {}
        known = np.ones(len(marks), bool)
        for name in self.task.encoders:
            rows = unchanged_rows(stored[name], self.task.source.patches, marks) if name in stored else {}
            features[name] = np.empty((len(marks), self.encoders[name].width), np.float32)
            if rows:
                features[name][list(rows)] = stored[name].rows[list(rows.values())]
            known &= np.isin(np.arange(len(marks)), list(rows))
        return features, known, stored

    def _map_blocks(self, function: Callable, blocks: Iterable) -> None:
        """Read an overview on all cores, a few blocks at a time, so that other slides' batches get in between."""

        def timed(block: object) -> None:
            with self.stopwatch("tissue"):
                function(block)

        with self.runner.submitting() as submit:
            for future in ahead((submit(timed, block) for block in blocks), self.runner.threads):
                future.result()
                self.on_progress(0, 0)
