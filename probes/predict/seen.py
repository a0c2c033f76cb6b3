"""Recognise the inputs that a model was trained on, and the other slides of those patients."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.encoders.snapshots import Seen, marks_in
from slidewise.engine.inputs.patients import patient_key
from slidewise.probes.cohort.patients import Patients
from slidewise.probes.predict.outputs import Prediction
from slidewise.probes.scoring.saved import SEEN_PATCHES, SavedModel


def mark_seen(
    predictions: Sequence[Prediction], saved: SavedModel, patients: Patients, are_new_patients: bool
) -> list[Prediction]:
    """The predictions with `seen` filled in.

    Args:
        predictions: Of all inputs.
        saved: The model, which knows its slides and patches by their fingerprints, and its patients by their ids.
        patients: Of the inputs.
        are_new_patients: Whether the user says that equal ids mean nothing.
    """
    marks = saved.details.get("seen", ())
    # A fine-tuned model stores the starts of its images' fingerprints as one text; the others store a list.
    holds = Seen(marks_in(marks)).holds if isinstance(marks, str) else frozenset(marks).__contains__
    same_files = {each.slide_id for each in predictions if any(map(holds, each.fingerprints))}
    trained_patches = marks_in(saved.details.get(SEEN_PATCHES, ""))
    same_files |= _folders_with(trained_patches, predictions)
    known = {key for slide_id in same_files for key in patients.keys_of(slide_id)}
    if not are_new_patients:
        known.update(saved.patients or ())

    def was_seen(prediction: Prediction) -> bool | None:
        keys = patients.keys_of(prediction.slide_id)
        if not keys and not prediction.fingerprints and prediction.status == "done":  # a folder of patches
            keys = frozenset([patient_key(prediction.slide_id)])
        if prediction.slide_id in same_files or keys & known:
            return True
        can_tell = prediction.fingerprints or (trained_patches and prediction.patch_fingerprints)
        return False if can_tell else None

    return [replace(each, seen=was_seen(each)) for each in predictions]


def _folders_with(trained: frozenset[str], predictions: Sequence[Prediction]) -> set[str]:
    """The folders that hold patches of training.

    A patch that several folders hold may be a blank one, which any slide gives. Such patches count only where they
    are most of a folder.
    """
    shared = [trained.intersection(each.patch_fingerprints) for each in predictions]
    holders = Counter(mark for marks in shared for mark in marks)
    return {
        each.slide_id
        for each, marks in zip(predictions, shared, strict=True)
        if any(holders[mark] == 1 for mark in marks) or 2 * len(marks) > len(set(each.patch_fingerprints))
    }


def seen_warning(predictions: Sequence[Prediction]) -> list[str]:
    """A warning that names the marked predictions, if there are any."""
    seen = [each.slide_id for each in predictions if each.seen]
    text = f"The model learnt from {len(seen):,} of these inputs or from their patients, so they are no test of it"
    return [Notice("seen-in-training", f"{text}: {some(seen)}.")] if seen else []
