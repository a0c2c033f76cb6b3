"""Keep out of self-supervised training whatever shares a file, a slide or a patient with val or test."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from slidewise.engine.inputs.fingerprint import patch_fingerprint
from slidewise.engine.inputs.splits import SPLITS
from slidewise.engine.training.data.members import Member
from slidewise.probes.cohort.leakage import with_their_groups
from slidewise.probes.cohort.table import Cohort


def sharing_with_held_out(
    candidates: Cohort, members: Sequence[Member], inputs: Cohort, input_members: Sequence[Member], held: np.ndarray
) -> np.ndarray:
    """(N,) bool: the candidates that must not be trained on. Both cohorts have a row for each slide and patch.

    Args:
        candidates: What could be trained on. It may be `inputs` itself.
        members: The candidates' files.
        inputs: What the encoders are judged on.
        input_members: The inputs' files.
        held: For each row of `inputs`, whether it is val or test.
    """
    held_files = set(_fingerprints(input_members, held)) - {None}
    everything = np.ones(len(candidates), bool)
    is_copy = np.array([fingerprint in held_files for fingerprint in _fingerprints(members, everything)])
    if candidates is inputs:
        return held | is_copy
    held_out = inputs.take(np.flatnonzero(held))
    shared = candidates.has_patient_among(held_out.all_patient_keys())
    held_slides = set(held_out.slides.names)
    shared |= np.array([slide in held_slides for slide in candidates.slides.tolist()])
    shared |= np.array([split in SPLITS[1:] for split in candidates.splits.tolist()])
    # A copy of a slide gives its patient away. A copy of a patch may be a blank one, which every slide has.
    is_slide = np.array([not patch for member in members for patch in member.source.patches or [""]])
    return with_their_groups(candidates, shared | (is_copy & is_slide)) | is_copy


def sharing_with_trained(
    inputs: Cohort, input_members: Sequence[Member], candidates: Cohort, members: Sequence[Member], allowed: np.ndarray
) -> np.ndarray:
    """(N,) bool: the inputs that are among the `allowed` candidates, or share a file, a slide or a patient with one."""
    if candidates is inputs:
        return allowed
    trained = candidates.take(np.flatnonzero(allowed))
    files = set(_fingerprints(members, allowed)) - {None}
    slides = set(trained.slides.names)
    is_copy = np.array([each in files for each in _fingerprints(input_members, np.ones(len(inputs), bool))])
    has_same_id = np.array([slide in slides for slide in inputs.slides.tolist()])
    return is_copy | has_same_id | inputs.has_patient_among(trained.all_patient_keys())


def keep_rows(members: Sequence[Member], cohort: Cohort, kept: np.ndarray) -> list[Member]:
    """The slides and patches of the `kept` rows. A slide takes its patient from the cohort, for the snapshots."""
    found = []
    start = 0
    for member in members:
        source = member.source
        own = kept[start : start + max(1, len(source.patches))]
        if own.any():
            patches = tuple(patch for patch, is_kept in zip(source.patches, own, strict=False) if is_kept)
            patient = source.patient if patches else cohort.patients[start]
            found.append(replace(member, source=replace(source, patches=patches, patient=patient)))
        start += len(own)
    return found


def _fingerprints(members: Sequence[Member], wanted: np.ndarray) -> Iterator[str | None]:
    listed = ((member, patch) for member in members for patch in member.source.patches or [""])
    for (member, patch), is_wanted in zip(listed, wanted, strict=True):
        if is_wanted:
            yield patch_fingerprint(member.source.path / patch) if patch else member.fingerprint
