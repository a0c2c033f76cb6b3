"""Teaching by clicking: the classes that a user names, their labelled tiles, and the classifier that they teach."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import as_utf8, counted, some
from slidewise.engine.core.threads import in_background
from slidewise.engine.inputs.names import plain
from slidewise.engine.inputs.patients import is_missing
from slidewise.probes.cohort.classes import class_key
from slidewise.probes.report.palette import COLOURS
from slidewise.viewer.catalog import Catalog, Entry
from slidewise.viewer.classifier import Classifier, fit_classifier, load_libraries
from slidewise.viewer.examples import Examples, tile_of
from slidewise.viewer.journal import Change, Journal, Tile
from slidewise.viewer.label_table import read_uploaded_table, write_table
from slidewise.viewer.overlays import Values
from slidewise.viewer.survey import Survey

MAX_CLASSES = len(COLOURS)
MAX_LABELS = 20_000
MAX_NAME_CHARACTERS = 120


class Teaching:
    """Threads may share it. A change is saved at once, and the classifier is fitted again when it is next needed.

    Args:
        catalog: The slides.
        journal: The file that keeps the labels.
    """

    def __init__(self, catalog: Catalog, journal: Path) -> None:
        self._catalog = catalog
        self._journal = Journal(journal)
        self._examples = Examples(catalog)
        self._classifiers = Cache[Classifier](1)
        self._surveys = Cache[Survey](1)
        self._lock = Lock()
        self._is_preparing = False

    def prepare(self) -> None:
        """Start to load what a fit needs, while the user names the classes and looks for the first examples."""
        if not self._is_preparing:
            self._is_preparing = True
            in_background(load_libraries)

    def state(self) -> dict[str, Any]:
        """The classes, the labels in use and the warnings, for the page."""
        with self._current() as journal:
            labels = self._labels_in_use()
            in_use = Counter(labels.values())
            saved = Counter(journal.labels.values())
            if journal.classes:
                self.prepare()
            classes = [
                {"name": name, "number": journal.classes[name], "tiles": in_use[name], "saved": saved[name]}
                for name in sorted(journal.classes, key=journal.classes.__getitem__)
            ]
            return {
                "classes": classes,
                "labels": [(tile.slide, tile.x, tile.y, label) for tile, label in labels.items()],
                "revision": journal.revision,
                "canUndo": journal.can_undo,
                "canRedo": journal.can_redo,
                "file": as_utf8(str(journal.path)),
                "notes": list(self._warnings(labels)),
            }

    def add_class(self, name: str) -> None:
        """Add a class without tiles."""
        with self._current() as journal:
            _check_limits(len(journal.classes) + 1, 0)
            journal.write(Change(add=[checked_name(name, journal.classes)]))

    def rename_class(self, old: str, new: str) -> None:
        """Give a class and its tiles another name."""
        with self._current() as journal:
            self._check_known(old)
            journal.write(Change(rename=(old, checked_name(new, journal.classes.keys() - {old}))))

    def remove_class(self, name: str, saved: int | None = None) -> None:
        """Remove a class and the labels of its tiles. It is refused if there are more than the `saved` agreed to."""
        with self._current() as journal:
            self._check_known(name)
            tiles = [tile for tile, label in journal.labels.items() if label == name]
            if saved is not None and len(tiles) > saved:
                raise SlidewiseError(f"“{name}” has gained labels that this page does not show. Reload the page.")
            journal.write(Change(labels=[(tile, None) for tile in tiles], remove=[name]))

    def label(self, entry: Entry, x: int, y: int, name: str | None) -> None:
        """Give the tile with this top-left corner a class, or with None take its label away."""
        entry.row_at(x, y)
        tile = tile_of(entry, x, y)
        with self._current() as journal:
            if name is not None:
                self._check_known(name)
                _check_limits(0, len(journal.labels) + (tile not in journal.labels))
            if journal.labels.get(tile) != name:
                journal.write(Change(labels=[(tile, name)]))

    def undo(self) -> None:
        """Take back the last change."""
        with self._current() as journal:
            journal.undo()

    def redo(self) -> None:
        """Take back the last undo."""
        with self._current() as journal:
            journal.redo()

    def table(self) -> bytes:
        """The labels as a CSV file, less those that would now name other tissue."""
        with self._current() as journal:
            labels = {tile: label for tile, label in journal.labels.items() if tile not in self._examples.outdated}
        return write_table(labels, self._catalog)

    def load_table(self, name: str, content: bytes, replace: bool) -> dict[str, Any]:
        """Add the labels of a table, all or none. A tile that has another class keeps it, unless `replace` is set."""
        loaded, notes = read_uploaded_table(name, content, self._catalog)
        with self._current() as journal:
            spellings = {class_key(known): known for known in journal.classes}
            new_classes = []
            for label in dict.fromkeys(loaded.values()):
                if class_key(label) not in spellings:
                    spellings[class_key(label)] = checked_name(label, ())
                    new_classes.append(spellings[class_key(label)])
            _check_limits(len(journal.classes) + len(new_classes), len(journal.labels.keys() | loaded))
            labels = {tile: spellings[class_key(label)] for tile, label in loaded.items()}
            differing = {tile: label for tile, label in labels.items() if journal.labels.get(tile) != label}
            taken = [(tile, label) for tile, label in differing.items() if replace or tile not in journal.labels]
            if taken:
                journal.write(Change(add=new_classes, labels=list(taken)))
        summary = f"Loaded {counted(len(taken), 'new label')} of the {len(labels):,} in {name}."
        return {"notes": [summary, *notes], "conflicts": len(differing) - len(taken)}

    def probabilities(self, entry: Entry) -> Values:
        """Each tile's probability of each class that has examples."""
        _, classifier, _ = self._taught()
        return Values(classifier.probabilities(entry.features), {"classes": classifier.classes})

    def survey(self, ranked_class: str | None) -> dict[str, Any]:
        """Go on applying the classifier to the archive. `Survey.advance` says what this returns."""
        key, classifier, tiles = self._taught()

        def start() -> Survey:
            labelled = defaultdict(list)
            for tile in tiles:
                labelled[tile.slide].append((tile.x, tile.y))
            return Survey(self._catalog, classifier, labelled, seed=len(tiles))

        return self._surveys.get(key, start).advance(ranked_class)

    @contextmanager
    def _current(self) -> Iterator[Journal]:
        """The journal for this thread alone, with what other viewers have added to it."""
        with self._lock:
            self._journal.refresh()
            self._examples.update(self._journal.labels)
            yield self._journal

    def _labels_in_use(self) -> dict[Tile, str]:
        return {tile: label for tile, label in self._journal.labels.items() if tile in self._examples.features}

    def _taught(self) -> tuple[Hashable, Classifier, Collection[Tile]]:
        """A key that differs whenever the examples do, their classifier, and their tiles."""
        with self._current() as journal:
            labels = self._labels_in_use()
            features = [self._examples.features[tile] for tile in labels]
            classes = sorted(set(labels.values()), key=journal.classes.__getitem__)
            key = (journal.revision, self._examples.stamps)
        if len(classes) < 2:
            raise SlidewiseError("Mark at least one tile of each of two classes.")
        # The lock is free again, so that a fit never delays the saving of a click.
        classifier = self._classifiers.get(key, lambda: fit_classifier(features, list(labels.values()), classes))
        return key, classifier, labels

    def _check_known(self, name: str) -> None:
        if name not in self._journal.classes:
            raise SlidewiseError(f"There is no class “{name}” any more.")

    def _warnings(self, in_use: Collection[Tile]) -> Iterator[str]:
        journal = self._journal
        outdated = self._examples.outdated
        absent = [tile for tile in journal.labels if tile not in in_use and tile not in outdated]
        if outdated:
            yield (
                f"Kept, but not used or downloaded: {counted(len(outdated), 'label')} on {_slides_of(outdated)}, "
                "made when the slide was another image or had tiles of another size."
            )
        if absent:
            yield (
                f"Kept, but not used: {counted(len(absent), 'label')} on {_slides_of(absent)}, "
                "where the store no longer has these tiles."
            )
        if journal.damaged_lines:
            yield f"Passed over {counted(journal.damaged_lines, 'damaged line')} in the file of labels."


def checked_name(typed: str, taken: Collection[str]) -> str:
    """A class's name with plain spaces. One that a table would not give back as it is, or that is taken, is refused."""
    name = " ".join(plain(typed).split())
    if not name or len(name) > MAX_NAME_CHARACTERS:
        raise SlidewiseError(f"A class needs a name of 1 to {MAX_NAME_CHARACTERS} characters.")
    if is_missing(name):
        raise SlidewiseError(f"In a table, “{name}” means that a tile has no label. Choose another name.")
    if not name.isprintable() or name.startswith("'"):
        raise SlidewiseError("A class's name cannot hold invisible characters or begin with an apostrophe.")
    for other in taken:
        if class_key(other) == class_key(name):
            raise SlidewiseError(f"There is a class “{other}” already.")
    return name


def _check_limits(classes: int, labels: int) -> None:
    if classes > MAX_CLASSES or labels > MAX_LABELS:
        raise SlidewiseError(
            f"The viewer keeps at most {MAX_CLASSES} classes and {MAX_LABELS:,} labels. "
            "`slidewise probe linear` takes larger tables."
        )


def _slides_of(tiles: Collection[Tile]) -> str:
    return some(sorted({tile.slide for tile in tiles}), 3)
