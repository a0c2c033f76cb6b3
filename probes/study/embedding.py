"""Embed one of a study's cohorts with several of its candidates."""

from collections.abc import Sequence
from pathlib import Path

from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import Runtime, Settings
from slidewise.engine.pipeline.embedder import Embedder
from slidewise.engine.pipeline.report import Report
from slidewise.probes.study.config import Data, External
from slidewise.probes.study.findings import Candidate

STORE = "store"


def embed_cohort(
    cohort: Data | External,
    candidates: Sequence[Candidate],
    tiles: Settings,
    out: Path,
    study_folder: Path,
    runtime: Runtime,
    observer: Observer,
) -> Report:
    """Embed the cohort's inputs, decoding each slide once for all the candidates.

    Args:
        cohort: The study's own data, or a task's external cohort.
        candidates: The encoders.
        tiles: How the study cuts slides.
        out: The folder in which the store is made.
        study_folder: It is passed over if it lies among the inputs.
        runtime: The device and the decoder.
        observer: Hears of the progress and of warnings.
    """
    with Embedder([candidate.spec for candidate in candidates], runtime) as embedder:
        return embedder.embed(
            cohort.inputs,
            out / STORE,
            tiles,
            slide_mpp=cohort.slide_mpp,
            kind=cohort.kind,
            masks=cohort.masks,
            observer=observer,
            skip=[study_folder],
        )
