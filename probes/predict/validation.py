"""External validation: score a saved model's predictions on a labelled cohort that it has never seen, by patient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import counted, some
from slidewise.probes.cohort.classes import class_key
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.leakage import groups_of, with_their_groups
from slidewise.probes.cohort.overlap import overlap_warning
from slidewise.probes.cohort.splits import Design, Split
from slidewise.probes.cohort.table import Categorical, Cohort
from slidewise.probes.mil.checks import NOBODY_CENSORED, check_one_outcome
from slidewise.probes.mil.cutoffs import CALLED_BY_SHARE, CLASS_SHARES, called, mean_shares
from slidewise.probes.predict.labels import Labels
from slidewise.probes.predict.outputs import Prediction
from slidewise.probes.scoring.classes import Outcome
from slidewise.probes.scoring.measured import Answers, add_answers, by_patient
from slidewise.probes.scoring.results import Result, name_of
from slidewise.probes.scoring.rows import add_outcomes
from slidewise.probes.scoring.saved import SavedModel

NAMED = 20  # in a warning. results.json names all


@dataclass(frozen=True)
class Validation:
    """A saved model's scores on a new cohort."""

    result: Result
    name: str  # of the model, in the result's rows
    answers: Answers  # for each patient
    outcome: Outcome | None  # the same as classes


def validate(
    saved: SavedModel, predictions: Sequence[Prediction], labels: Labels, source: str, warnings: Sequence[str]
) -> Validation:
    """Join the labels to the predictions, leave out whom the model was trained on, and score the rest.

    Args:
        saved: The model.
        predictions: Of every input, whether it was done or not, with `seen` filled in.
        labels: The tables, and how they are read.
        source: What the report calls the inputs.
        warnings: About the predictions, which the report repeats.
    """
    cohort = _read(predictions, labels)
    rows, left_out = _scored_rows(cohort, predictions)
    slide_count = len(cohort)
    cohort = cohort.take(rows)
    predictions = [predictions[row] for row in rows]
    if cohort.target_kind == "class":
        cohort = replace(cohort, labels=_as_the_models(cohort.labels, saved.classes))
    elif cohort.target_kind == "survival":
        check_one_outcome(cohort)
    made_by = {saved.encoder: saved.fitted_on} if saved.fitted_on else {}
    dataset = Dataset(**vars(cohort), source=source, made_by=made_by)

    groups = groups_of(cohort)
    everyone = np.arange(len(cohort))
    answers = by_patient(cohort, groups, everyone, np.array([_answer(saved, cohort, each) for each in predictions]))
    if saved.task != "mil":  # equal shares must stay a tie, however their means were rounded
        answers = replace(answers, predicted=answers.predicted.round(12))
    statement = f"The saved model is applied as it is, and scored on {len(cohort):,} of the {slide_count:,} slides"
    statement += f", which are of {counted(groups.max() + 1, 'patient')}." if cohort.unit == "patient" else "."
    cautions = [*_cautions(saved, cohort, predictions, answers), *_left_out_warnings(left_out)]
    plan = Design(cohort.unit, groups, Split(everyone[:0], everyone), statement, tuple(cautions))
    result = Result("predict", dataset, plan, _method(saved, cohort), {"seed": 0}, things="slides")
    result.details = {"task": saved.task, "cutoff": saved.details.get("cutoff"), "left_out": left_out}

    entry = (saved.encoder, saved.variant)
    cutoff = saved.details.get("cutoff")
    outcome = None
    if cohort.target_kind == "class":
        predicted = called(answers.predicted, saved.classes, cutoff, mean_shares(saved.details))
        probabilities = answers.predicted if saved.task == "mil" else None
        outcome = Outcome(cohort.labels.codes[answers.rows], predicted, answers.predicted, probabilities=probabilities)
        result.pooling = f"Each score comes from this one cohort, in which each {cohort.unit} counts once."
        add_outcomes(result, plan, [answers.rows], {entry: [outcome]}, "folds")
    else:
        if cohort.target_kind == "survival":
            answers = replace(answers, is_high=answers.predicted > cutoff)
        add_answers(result, plan, {entry: [answers]})
    if not result.rows:
        raise SlidewiseError("No two patients can be compared: none had the event while another was still followed.")
    result.warnings += warnings
    return Validation(result, name_of(entry), answers, outcome)


def _read(predictions: Sequence[Prediction], labels: Labels) -> Cohort:
    items = [Item(each.slide_id, patient=each.patient_id, fingerprint=_fingerprint(each)) for each in predictions]
    joined = read_cohort(items, labels.tables, labels.options, holder="the input", target=labels.target)
    if joined.tile_labels:
        raise SlidewiseError(
            "The table labels tiles, by x and y. `predict` scores one label for each slide or patient."
        )
    return joined.cohort


def _fingerprint(prediction: Prediction) -> str | None:
    return prediction.fingerprints[0] if prediction.fingerprints else None


def _scored_rows(cohort: Cohort, predictions: Sequence[Prediction]) -> tuple[np.ndarray, dict[str, list[str]]]:
    """The rows that can be scored, and the names of the others by the reason."""
    is_done = np.array([each.status == "done" for each in predictions])
    was_seen = with_their_groups(cohort, np.array([bool(each.seen) for each in predictions]))
    seen_rows = np.flatnonzero(was_seen & cohort.is_labelled).tolist()
    left_out = {
        "seen_in_training": sorted({cohort.patients[row] or predictions[row].slide_id for row in seen_rows}),
        "no_label": list(cohort.slides.take(np.flatnonzero(is_done & ~cohort.is_labelled)).names),
        "no_prediction": list(cohort.slides.take(np.flatnonzero(~is_done & ~was_seen & cohort.is_labelled)).names),
    }
    rows = np.flatnonzero(is_done & ~was_seen & cohort.is_labelled)
    if not len(rows):
        raise SlidewiseError(" ".join(["No slide can be scored.", *_left_out_warnings(left_out), *cohort.notes]))
    return rows, left_out


def _left_out_warnings(left_out: dict[str, list[str]]) -> list[str]:
    seen, unlabelled, failed = left_out.values()
    warnings: list[str] = []
    if seen:
        text = (
            f"The scores leave out {counted(len(seen), 'patient')} that the model was trained on: {some(seen, NAMED)}."
        )
        text += " If they are other people with the same ids, give --new-patients."
        warnings.append(Notice("training-patients-left-out", text))
    for names, why in ((unlabelled, "a label"), (failed, "a prediction")):
        if names:
            text = f"The scores leave out {counted(len(names), 'slide')} without {why}: {some(names)}."
            warnings.append(Notice("not-scored", text))
    return warnings


def _as_the_models(labels: Categorical, classes: Sequence[str]) -> Categorical:
    """The labels in the model's own spelling and order, with all its classes."""
    code_of = {class_key(name): code for code, name in enumerate(classes)}
    code_of |= {name: code for code, name in enumerate(classes)}
    codes = [code_of.get(name, code_of.get(class_key(name))) for name in labels.names]
    unknown = [name for name, code in zip(labels.names, codes, strict=True) if code is None]
    if unknown:
        raise SlidewiseError(
            f"The model does not know the class {some([repr(name) for name in unknown])}. Its classes are "
            f"{some([repr(name) for name in classes], NAMED)}. Rename a class with --map OLD=NEW, or leave it out "
            "with --drop."
        )
    return Categorical(np.array(codes)[labels.codes], tuple(classes))


def _answer(saved: SavedModel, cohort: Cohort, prediction: Prediction) -> float | list[float]:
    if cohort.target_kind != "class":
        return prediction.values["risk" if cohort.target_kind == "survival" else "predicted"]
    prefix = "p" if saved.task == "mil" else "share"
    return [prediction.values[f"{prefix}_{name}"] for name in saved.classes]


def _cautions(saved: SavedModel, cohort: Cohort, predictions: Sequence[Prediction], answers: Answers) -> list[str]:
    cautions: list[str] = []
    unnamed = cohort.slides.take(np.flatnonzero(cohort.patients.codes < 0)).names
    if unnamed:
        text = (
            f"No patient is known for {counted(len(unnamed), 'slide')}, so each counts as a new one: {some(unnamed)}."
        )
        cautions.append(Notice("unknown-patient", text))
    if not saved.patients:
        why = "was trained without patient ids" if saved.patients is not None else "has no list of patients beside it"
        text = f"The model {why}, so a training patient is recognised only by a slide that it was trained on."
        cautions.append(Notice("training-patients-unknown", text))
    if cohort.events is not None and cohort.events.all():
        cautions.append(NOBODY_CENSORED)
    absent = [name for name in cohort.labels.names if not len(cohort.labels.rows(name))]
    if absent:
        text = f"This cohort has nobody of the class {some(absent)}, which means over the classes leave out."
        cautions.append(Notice("absent-class", text))
    owners = groups_of(cohort)[answers.rows]
    mixed = cohort.patients.take(answers.rows[np.bincount(owners)[owners] > 1]).names
    if mixed:
        cautions.append(f"These patients' slides differ in their label, and count once for each label: {some(mixed)}.")
    overlap = [each.slide_id for each in predictions if each.seen_by_encoder]
    if overlap:
        cautions.append(overlap_warning(len(overlap), len(predictions), "slides", [saved.encoder], some(overlap)))
    return cautions


def _method(saved: SavedModel, cohort: Cohort) -> str:
    if saved.task == "mil":
        sentences = ["Each slide gets the mean answer of the networks of all folds."]
    else:
        sentences = ["The model classifies tiles. A slide's score for a class is the share of its tiles in that class."]
    if cohort.target_kind == "class":
        cutoff = saved.details.get("cutoff")
        if cohort.unit == "patient":
            sentences.append("A patient's prediction is the mean over their slides.")
        if cutoff is None:
            is_corrected = CLASS_SHARES in saved.details
            sentences.append(CALLED_BY_SHARE if is_corrected else "The class with the highest score is called.")
        else:
            sentences.append(f"The positive class is called from a probability of {cutoff:.3g}, as fixed in training.")
    return " ".join([*sentences, "Nothing is fitted or chosen on this cohort."])
