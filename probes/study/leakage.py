"""Keep out of training whatever shares a file, a slide or a patient with val or test."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.inputs.fingerprint import patch_fingerprint
from slidewise.engine.training.data.corpus import Corpus
from slidewise.engine.training.data.members import Member
from slidewise.probes.cohort.labels import Labels, read_labels

Item = tuple[str, str]  # a slide's id and "", or a part's id and a patch's path
Traits = set[tuple[str, str]]  # each a file's fingerprint, a slide, a patient or a split


class Known:
    """What the inputs and the tables of labels say of a corpus."""

    def __init__(self, corpus: Corpus, tables: Collection[str]) -> None:
        slides = {seen.id: seen.patient for seen in corpus.sources if not seen.patches}
        patches = [_listed(member, name) for member in corpus.members for name in member.source.patches]
        self.members, self.tables = corpus.members, list[Labels]()
        for table in tables:
            with suppress(SlidewiseError):  # it need not name anything here
                self.tables.append(read_labels([Path(table)], slides, patches))

    def traits(self, member: Member, patch: str) -> Traits:
        source = member.source
        mark = patch_fingerprint(source.path / patch) if patch else member.fingerprint
        found = [("file", mark), ("slide", None if patch else source.id), ("patient", source.patient)]
        for table in self.tables:
            found += table.items.get(_listed(member, patch), {}).items()
        return {(fact, value) for fact, value in found if value and fact != "label"}

    def of(self, items: Collection[Item]) -> Iterator[Traits]:
        for member in self.members:
            names = member.source.patches or [""]
            yield from (self.traits(member, name) for name in names if (member.source.id, name) in items)


def allowed(known: Known, held: Known, items: Collection[Item]) -> tuple[list[Member], int]:
    """Less what is like the `held` items; and how many of the slides and patches that are left name no patient."""
    barred = {trait for traits in held.of(items) for trait in traits if trait[0] != "split"}
    barred |= {("split", "val"), ("split", "test")}
    members, nameless = [], 0
    for member in known.members:
        source, patients = member.source, {}
        for name in source.patches or [""]:
            if not (known is held and (source.id, name) in items) and barred.isdisjoint(
                own := known.traits(member, name)
            ):
                patients[name] = min((value for fact, value in own if fact == "patient"), default=None)
        if patients:
            nameless += sum(patient is None for patient in patients.values())
            source = replace(source, patches=tuple(filter(None, patients)), patient=source.patient or patients.get(""))
            members.append(replace(member, source=source))
    return members, nameless


def _listed(member: Member, patch: str) -> str:
    """As the tables are matched."""
    return f"{member.source.path.name}/{patch}" if patch else member.source.id
