"""Each slide's patient, for the commands that need no classes: `predict`, `search` and `view`."""

from collections.abc import Mapping

from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.core.text import counted, some
from slidewise.engine.inputs.patients import patient_of
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.label_tables import Tables, table_sources
from slidewise.probes.cohort.settings import TableOptions


class Patients:
    """The patients of some slides, by the same rules as in training. One patient has one name, however it is spelt.

    Args:
        recorded: Each slide's id, with the patient that a manifest gave it, if any.
        tables: Label tables. Only their slides and patients matter.
        options: Which columns are read, and how patients are found in names.
        as_patches: Whether a table may also name them as it names patches, as in a column `image`.
    """

    def __init__(
        self,
        recorded: Mapping[str, str | None],
        tables: Tables | None = None,
        options: TableOptions = TableOptions(),
        as_patches: bool = False,
    ) -> None:
        items = [Item(name, name if as_patches else None, patient_of("", own)) for name, own in recorded.items()]
        given = options.table_options()
        given.update(split_column="none", site_column="none")
        options = TableOptions(**given)
        self._cohort = read_cohort(items, tables, options, with_labels=False, must_match=False).cohort
        self._by_slide = dict(zip(recorded, self._cohort.patients.tolist(), strict=True))
        self.sources = self._cohort.sources  # sentences that say which columns and names were read
        self.notes = list(self._cohort.notes)
        # A table may list other slides too, but those that it lacks could be any patient's.
        unknown = [name for name, patient in self._by_slide.items() if patient is None]
        if unknown and (table_sources(tables) or options.patient_pattern):
            text = f"No table or name gives the patient of {counted(len(unknown), 'slide')}: {some(unknown)}."
            self.notes.append(Notice("unknown-patient", text))

    def report(self, observer: Observer) -> None:
        """Say which columns were read, and warn of what is doubtful."""
        for sentence in self.sources:
            observer.note(sentence)
        for warning in self.notes:
            observer.warn(warning)

    def of(self, slide_id: str) -> str | None:
        """The slide's patient, if it is known."""
        return self._by_slide.get(slide_id)

    def keys_of(self, slide_id: str) -> frozenset[str]:
        """The `patient_key` of every id of the slide's patient, to compare with the patients that a model saw."""
        return self._cohort.keys_of(self.of(slide_id))
