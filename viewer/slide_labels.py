"""What the tables of `--labels` say of each slide: its class, its measured value or its survival."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.inputs.patients import patient_of
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.cohort.targets import Target
from slidewise.viewer.catalog import Catalog

if TYPE_CHECKING:
    from slidewise.probes.predict.tiles import TileModel


def slide_labels(catalog: Catalog, models: Iterable["TileModel"], observer: Observer) -> dict[str, dict[str, str]]:
    """By slide id, the text to show for each column: the label column, and those that the models learnt from.

    Args:
        catalog: The slides and their tables.
        models: The models that are shown.
        observer: Hears if the label column cannot be read. The slides are then shown without it.
    """
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    if not catalog.tables:
        return labels
    items = [Item(name, patient=patient_of("", patient)) for name, patient in catalog.recorded_patients.items()]

    def read(column: str | None, target: Target) -> None:
        options = replace(catalog.options, label_column=column, split_column="none", site_column="none")
        cohort = read_cohort(items, catalog.tables, options, must_match=False, target=target).cohort
        for row, item in enumerate(items):
            text = _text(cohort, row)
            if text:
                labels[item.id][cohort.target or "label"] = text

    try:
        read(catalog.options.label_column, Target())
    except SlidewiseError as error:
        observer.warn(Notice("labels-not-shown", f"The slides' labels are not shown. {error}"))
    for model in models:
        if model.task == "mil":
            with suppress(SlidewiseError):  # the tables may have been given for their patients alone
                read(None if model.target == "survival" else model.target_name or None, model.table_target)
    return labels


def _text(cohort: Cohort, row: int) -> str | None:
    if cohort.values is None:
        return cohort.labels[row]
    value = float(cohort.values[row])
    if math.isnan(value):
        return None
    if cohort.events is None:
        return f"{value:g}"
    return f"event at {value:g}" if cohort.events[row] else f"censored at {value:g}"
