"""The file that keeps the labels that a user clicks.

Each change is one line of JSON, which is added to the file and flushed to the disk before the page shows it. Nothing
is ever overwritten, so a crash costs no earlier work, and several viewers can share one file.
"""

import os
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from slidewise.engine.core.errors import SlidewiseError, cause, reading

FILE_NAME = "clicked-labels.jsonl"
SUFFIX = ".jsonl"


class Tile(NamedTuple):
    """A labelled tile. With the fingerprint and the size, a label never passes to other tissue under the same name."""

    slide: str
    x: int
    y: int
    fingerprint: str
    width_level0: int


class Change(BaseModel, extra="forbid"):
    """One line of the file. Its fields are applied in this order."""

    time: datetime | None = None
    add: list[str] = []  # new classes
    rename: tuple[str, str] | None = None  # a class's old name and its new one
    labels: list[tuple[Tile, str | None]] = []  # None takes a tile's label away
    remove: list[str] = []  # classes, which stay for as long as any tile has them


class Step(NamedTuple):
    """A change that this viewer has made, and the one that takes it back."""

    made: Change
    opposite: Change


class Journal:
    """The classes and labels that a file's changes add up to. One thread at a time may use it.

    Args:
        path: The file. It is created by the first change.

    Attributes:
        classes: Each class with its number, which gives it its colour and its key.
        labels: The class of each labelled tile.
        revision: A number that grows with every change.
        damaged_lines: How many lines could not be read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.classes: dict[str, int] = {}
        self.labels: dict[Tile, str] = {}
        self.revision = 0
        self.damaged_lines = 0
        self._bytes_read = 0
        self._last_line = b""
        self._is_on_disk = True
        self._undos: list[Step] = []
        self._redos: list[Step] = []
        if path.suffix != SUFFIX:
            raise SlidewiseError(f"The journal's name must end in {SUFFIX}, unlike {path}. The page can load a table.")
        self.refresh()
        if self.damaged_lines and not self.revision:
            raise SlidewiseError(f"{path} is not a journal of clicked labels. Name another file with --journal.")

    @property
    def can_undo(self) -> bool:
        """Whether this viewer has made a change that it can take back."""
        return bool(self._undos)

    @property
    def can_redo(self) -> bool:
        """Whether this viewer's last step was an undo."""
        return bool(self._redos)

    def refresh(self) -> None:
        """Read the lines that have been added since the last look, by this viewer or by another."""
        added = self._read_from(self._bytes_read - len(self._last_line))
        if added.startswith(self._last_line):
            added = added.removeprefix(self._last_line)
        else:  # the file was deleted or replaced, so the next change saves everything again
            self._is_on_disk = False
            self._bytes_read = 0
            self._last_line = b""
            added = self._read_from(0)
        *lines, _unfinished = added.split(b"\n")
        for line in lines:
            self._last_line = line + b"\n"
            self._bytes_read += len(self._last_line)
            try:
                if line.strip():
                    self._apply(Change.model_validate_json(line))
            except ValidationError:
                self.damaged_lines += 1

    def write(self, change: Change) -> None:
        """Save a change and apply it. If it cannot be saved, nothing changes."""
        self._undos.append(self._append(change))
        self._redos.clear()

    def undo(self) -> None:
        """Take back this viewer's last change, by adding its opposite."""
        self._take_back(self._undos, self._redos)

    def redo(self) -> None:
        """Take back the last undo."""
        self._take_back(self._redos, self._undos)

    def _take_back(self, steps: list[Step], taken_back: list[Step]) -> None:
        """Take back the last of `steps`. One that would spoil another viewer's work is refused and forgotten."""
        if not steps:
            return
        self.refresh()
        if not self._still_stands(steps[-1].made):
            steps.pop()
            raise SlidewiseError("That step cannot be taken back: another viewer has changed the same labels since.")
        taken_back.append(self._append(steps[-1].opposite))
        steps.pop()

    def _still_stands(self, change: Change) -> bool:
        """Whether its tiles have the labels that it gave them, and a name that it freed is still free."""
        if change.rename:
            old, new = change.rename
            if self.classes.keys() & {old, new} != {new}:
                return False
        return all(self.labels.get(tile) == label for tile, label in change.labels)

    def _read_from(self, position: int) -> bytes:
        with reading(self.path):
            try:
                with self.path.open("rb") as file:
                    file.seek(position)
                    return file.read()
            except FileNotFoundError:
                return b""

    def _append(self, change: Change) -> Step:
        """Add the change to the file."""
        self.refresh()
        opposite = self._opposite(change)
        changes = [change]
        if not self._is_on_disk:
            changes.insert(0, Change(add=list(self.classes), labels=list(self.labels.items())))
        now = datetime.now(UTC).replace(microsecond=0)
        lines = [each.model_copy(update={"time": now}).model_dump_json(exclude_defaults=True) for each in changes]
        if self._read_from(self._bytes_read):  # a crash left half a line, which must not swallow this one
            lines.insert(0, "")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write("\n".join([*lines, ""]).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise SlidewiseError(
                f"Cannot write {self.path}: {cause(error)}. Start the viewer with --journal FILE{SUFFIX} "
                "to keep the labels somewhere else."
            ) from error
        self._is_on_disk = True
        self.refresh()
        return Step(change, opposite)

    def _apply(self, change: Change) -> None:
        for name in change.add:
            self._add_class(name)
        if change.rename and change.rename[0] in self.classes:
            old, new = change.rename
            number = self.classes.pop(old)
            self.classes.setdefault(new, number)
            self.labels = {tile: new if name == old else name for tile, name in self.labels.items()}
        for tile, label in change.labels:
            if label is None:
                self.labels.pop(tile, None)
            else:
                self._add_class(label)
                self.labels[tile] = label
        for name in change.remove:
            if name not in self.labels.values():
                self.classes.pop(name, None)
        self.revision += 1

    def _add_class(self, name: str) -> None:
        if name not in self.classes:
            self.classes[name] = next(number for number in count() if number not in self.classes.values())

    def _opposite(self, change: Change) -> Change:
        return Change(
            add=change.remove,
            rename=change.rename and (change.rename[1], change.rename[0]),
            labels=[(tile, self.labels.get(tile)) for tile, _ in change.labels],
            remove=change.add,
        )
