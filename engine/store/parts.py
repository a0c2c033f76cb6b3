"""A folder of patches that has grown or shrunk: keep each patch in its stored part, and reuse its stored row."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.folders import split_into_parts
from slidewise.engine.inputs.source import Source, part_id, part_of
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.ledger import Ledger, is_there


def keep_stored_parts(sources: list[Source], ledger: Ledger) -> tuple[list[Source], list[str]]:
    """Regroup the patches of each folder, so that stored parts keep their patches and new patches form new parts.

    Returns the sources, and the ids of the stored parts that have no patch left. New parts take the free numbers in
    order, so shards that start at different times agree on them.
    """
    stored_ids = defaultdict(list)
    for slide_id in sorted(ledger.stored):
        stored_ids[part_of(slide_id)].append(slide_id)
    regrouped = []
    folders = defaultdict(list)
    for source in sources:
        name = part_of(source.id)
        if source.patches and not source.problem and name and name in stored_ids:
            folders[name].append(source)
        else:
            regrouped.append(source)
    emptied = []
    for name, listed in folders.items():
        parts, without_patches = _regroup(name, listed, stored_ids[name], ledger)
        regrouped += parts
        emptied += without_patches
    return regrouped, emptied


def _regroup(name: str, listed: list[Source], stored: list[str], ledger: Ledger) -> tuple[list[Source], list[str]]:
    """`listed` are the parts of one folder as a new store would have them, and `stored` the ids that this one has."""
    records = [ledger.records[slide_id] for slide_id in stored if slide_id in ledger.records]
    elsewhere = [record for record in records if record.source != str(listed[0].path)]
    if any(map(is_there, elsewhere)):
        return listed, []  # another folder has the same name, and the plan refuses this one

    by_id = {source.id: source for source in listed}
    holder: dict[str, str] = {}
    for slide_id in stored:
        for patch in _members(slide_id, by_id.get(slide_id), ledger):
            holder.setdefault(patch, slide_id)
    members: dict[str | None, list[str]] = defaultdict(list)
    for source in listed:
        for patch in source.patches:
            members[holder.get(patch)].append(patch)
    new = members.pop(None, [])
    if elsewhere and not members:
        return listed, []  # nothing but its name says that this is the stored folder

    parts = {str(slide_id): tuple(patches) for slide_id, patches in members.items()}
    emptied = [slide_id for slide_id in stored if slide_id not in parts]
    free_ids = (part_id(name, number) for number in count() if part_id(name, number) not in members)
    parts.update(zip(free_ids, split_into_parts(new), strict=False))
    return [replace(listed[0], id=slide_id, patches=parts[slide_id]) for slide_id in sorted(parts)], emptied


def _members(slide_id: str, listed: Source | None, ledger: Ledger) -> Sequence[str]:
    """The patches that a stored part was made from. Of several encoders' files, the most recent one counts."""
    files = []
    for encoder in ledger.stored[slide_id]:
        with suppress(SlidewiseError):
            files.append(SlideFeatures(ledger.store.features_path(encoder, slide_id), slide_id))
    if not files:
        return listed.patches if listed else ()  # the plan reports the damage
    record = ledger.records.get(slide_id)
    current = [file for file in files if record and not record.outdates(file.provenance)]
    file = min(current or files, key=len)
    unnamed_drops = file.provenance["dropped"] and "unreadable" not in file.provenance
    if unnamed_drops and listed and fingerprint(listed) == file.provenance["fingerprint"]:
        return listed.patches
    return patches_of(file)


def patches_of(file: SlideFeatures) -> list[str]:
    """The patches that a part was made from, with those that could not be read."""
    return [*(file.paths or ()), *file.provenance.get("unreadable", ())]


def has_lost_patches(file: SlideFeatures, source: Source) -> bool:
    """Whether the part now has fewer patches than were stored, and no new ones."""
    stored = len(file) + file.provenance["dropped"]
    return 0 < len(source.patches) < stored and set(source.patches) <= set(patches_of(file))


def unchanged_rows(file: SlideFeatures, patches: Sequence[str], marks: Sequence[str | None]) -> dict[int, int]:
    """For each patch that is stored with the same path and fingerprint: its place in `patches`, and its stored row."""
    stored_marks = file.dataset("fingerprints")
    if stored_marks is None:
        return {}
    stored = zip(file.paths or (), map(os.fsdecode, stored_marks), strict=True)
    rows: dict[tuple[str, str | None], int] = {patch: row for row, patch in enumerate(stored)}
    return {place: rows[patch] for place, patch in enumerate(zip(patches, marks, strict=True)) if patch in rows}
