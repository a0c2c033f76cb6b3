"""Tell a store where its slides are after they have been moved or renamed. No feature is touched."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from slidewise.engine.core.urls import is_url
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.source import Source, part_of
from slidewise.engine.store.ledger import fingerprint_if_there, is_there, new_record
from slidewise.engine.store.records import Record, write_record
from slidewise.engine.store.store import Store, as_store


@dataclass(frozen=True)
class Relinked:
    """What `relink` did.

    Attributes:
        moved: The ids of the slides whose new place was recorded.
        unchanged: Those that were found where the store already had them.
        missing: Those that are still not where the store has them.
    """

    moved: list[str]
    unchanged: list[str]
    missing: list[str]


def relink(store: Store | str | Path, inputs: Inputs) -> Relinked:
    """Record the new places of a store's slides. They are recognised by their content, and keep their ids.

    Args:
        store: The store, or its folder.
        inputs: Where the slides are now: files, folders or manifests, as for `embed`. Other slides are passed over.
    """
    store = as_store(store)
    records = [record for record in store.records().values() if record.source and record.fingerprint]
    sources = collect(inputs, "auto").sources
    if any(source.patches for source in sources) and not any(part_of(record.id) for record in records):
        sources += collect(inputs, "slides").sources  # small images that were embedded as slides
    found = defaultdict(list)
    for source in sources:
        found[fingerprint_if_there(source)].append(source)
    holders = defaultdict(list)
    for record in records:
        holders[record.fingerprint].append(record)

    relinked = Relinked([], [], [])
    for record in records:
        rivals = [other for other in holders[record.fingerprint] if other is not record and not other.copy_of]
        found_at = _new_place(record, found[record.fingerprint], rivals)
        if found_at is None:
            if not is_there(record) and not is_url(record.source):
                relinked.missing.append(record.id)
            continue
        place = new_record(found_at, [])
        if (place.source, place.companions) == (record.source, record.companions):
            relinked.unchanged.append(record.id)
            continue
        moved = replace(
            record, source=place.source, companions=place.companions, version=place.version, origin=place.origin
        )
        write_record(store.record_path(record.id), moved)
        relinked.moved.append(record.id)
    return relinked


def _new_place(record: Record, candidates: Sequence[Source], rivals: Sequence[Record]) -> Source | None:
    """Of the files with the record's fingerprint, the one whose path ends most like the recorded path.

    A fingerprint samples a file. So where other stored slides, the `rivals`, share it, only a file's path tells which
    it is. The file must then suit the record better than any other file does, and better than it suits any rival.
    """
    if not candidates:
        return None
    best = max(candidates, key=partial(_shared_parts, record))
    if not rivals:
        return best
    contenders = [_shared_parts(record, other) for other in candidates if other.location != best.location]
    contenders += [_shared_parts(rival, best) for rival in rivals if rival.id != record.copy_of]
    return best if _shared_parts(record, best) > max(contenders, default=0) else None


def _shared_parts(record: Record, source: Source) -> int:
    """How many names, counted from the end, the source's path has in common with the recorded one."""
    recorded = Path(record.source).parts[::-1]
    pairs = zip(recorded, Path(source.location).parts[::-1], strict=False)
    return next((number for number, (old, new) in enumerate(pairs) if old != new), len(recorded))
