"""The choice of annotated regions to embed: `--regions` and `--region-class`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from slidewise.engine.annotations.classes import is_exclusion, is_ignored
from slidewise.engine.annotations.reader import AnnotationError, read_annotations
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.core.validation import checked


@dataclass(frozen=True)
class SlideRegions:
    """One slide's annotation file, and the classes in it that are embedded."""

    path: Path
    classes: tuple[str, ...]  # from `chosen_classes`; empty for all

    def includes(self, name: str | None) -> bool:
        """Whether the regions of this class are embedded."""
        return not self.classes or (name or "").casefold() in self.classes


def chosen_classes(folder: str | Path | None, names: str | Iterable[str]) -> tuple[str, ...] | None:
    """The classes in the one form that is stored and compared, or None where no folder of regions is given."""
    given = checked("region_classes", names, tuple[str, ...])
    if folder is None:
        if given:
            raise SlidewiseError("--region-class needs --regions, the folder of annotations.")
        return None
    for name in given:
        if is_ignored(name) or is_exclusion(name):
            raise SlidewiseError(f"--region-class cannot be {name}: such regions are always left out.")
    return tuple(sorted({name.strip().casefold() for name in given}))


def check_classes_occur(classes: tuple[str, ...], paths: Iterable[Path]) -> None:
    """Refuse a class that no file has, since it is mistyped. Files are read only until all have been seen."""
    missing = set(classes)
    seen: set[str] = set()
    for path in paths:
        if not missing:
            return
        try:
            names = {name for name, _ in read_annotations(path).outlines if name}
        except AnnotationError:
            continue  # its slide fails, with the reason
        seen |= names
        missing -= {name.casefold() for name in names}
    if missing:
        raise SlidewiseError(
            f"No region has the class {some(sorted(missing))}. The classes are: {some(sorted(seen), 20) or 'none'}."
        )
