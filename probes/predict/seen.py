"""Recognise the inputs that a model was trained on, and the other slides of those patients."""

from collections.abc import Sequence
from dataclasses import replace

from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.encoders.snapshots import Seen, marks_in
from slidewise.engine.inputs.patients import patient_key
from slidewise.probes.cohort.patients import Patients
from slidewise.probes.predict.outputs import Prediction
from slidewise.probes.scoring.saved import SavedModel


def mark_seen(
    predictions: Sequence[Prediction], saved: SavedModel, patients: Patients, are_new_patients: bool
) -> list[Prediction]:
    """The predictions with `seen` filled in.

    Args:
        predictions: Of all inputs.
        saved: The model, which knows its training slides by their fingerprints, and its patients by their ids.
        patients: Of the inputs.
        are_new_patients: Whether the user says that equal ids mean nothing.
    """
    marks = saved.details.get("seen", ())
    # A fine-tuned model stores the starts of its images' fingerprints as one text; the others store a list.
    holds = Seen(marks_in(marks)).holds if isinstance(marks, str) else frozenset(marks).__contains__
    same_files = {each.slide_id for each in predictions if any(map(holds, each.fingerprints))}
    known = {key for slide_id in same_files for key in patients.keys_of(slide_id)}
    if not are_new_patients:
        known.update(saved.patients or ())

    def was_seen(prediction: Prediction) -> bool | None:
        keys = patients.keys_of(prediction.slide_id)
        if not keys and not prediction.fingerprints and prediction.status == "done":  # a folder of patches
            keys = frozenset([patient_key(prediction.slide_id)])
        if prediction.slide_id in same_files or keys & known:
            return True
        return False if prediction.fingerprints else None

    return [replace(each, seen=was_seen(each)) for each in predictions]


def seen_warning(predictions: Sequence[Prediction]) -> list[str]:
    """A warning that names the marked predictions, if there are any."""
    seen = [each.slide_id for each in predictions if each.seen]
    text = f"The model learnt from {len(seen):,} of these inputs or from their patients, so they are no test of it"
    return [Notice("seen-in-training", f"{text}: {some(seen)}.")] if seen else []
