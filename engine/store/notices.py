"""Sum up the warnings of many slides in a few lines, for the output of every command that uses them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from slidewise.engine.core.progress import Notice, code_of
from slidewise.engine.core.text import counted, some
from slidewise.engine.store.records import UNCODED, Record

NAMED_SLIDES = 5
MAX_UNCODED_KINDS = 5  # warnings without a code are told apart by their text, which may differ for every slide
MAX_REASONS = 3
SEE_STATUS = "`slidewise status` lists them all."


def summarise(records: Iterable[Record]) -> list[Notice]:
    """One warning for each kind that these slides have, commonest first, however many slides there are."""
    kinds: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    by_rule: dict[int, list[str]] = defaultdict(list)
    for record in records:
        if record.status != "done":
            continue
        for doubt in record.doubts:
            code = code_of(doubt)
            kinds[code, doubt if code == UNCODED else ""].setdefault(record.id, doubt)
        if record.tissue_rule is not None:
            by_rule[record.tissue_rule].append(record.id)

    commonest = sorted(kinds, key=lambda kind: -len(kinds[kind]))
    rare = [kind for kind in commonest if kind[0] == UNCODED][MAX_UNCODED_KINDS:]
    shown = set(commonest).difference(rare)
    warnings = [Notice(kind[0], _one_kind(kinds[kind])) for kind in commonest if kind in shown]
    if rare:
        slides = dict.fromkeys(slide_id for kind in rare for slide_id in kinds[kind])
        warnings.append(Notice(UNCODED, f"Other warnings concern {some(slides, NAMED_SLIDES)}. {SEE_STATUS}"))
    if len(by_rule) > 1:
        warnings.append(_mixed_rules(by_rule))
    return warnings


def left_out(reasons: Mapping[str, str], encoder: str) -> Notice:
    """The warning that some of a store's inputs have no usable features. `reasons` says why, by slide id."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for slide_id, reason in reasons.items():
        by_reason[reason].append(slide_id)
    commonest = sorted(by_reason, key=lambda reason: -len(by_reason[reason]))
    examples = [f"{some(by_reason[reason], 3)} ({reason})" for reason in commonest[:MAX_REASONS]]
    text = f"Left out {counted(len(reasons), 'input')} without usable {encoder} features: {'; '.join(examples)}."
    return Notice("left-out", f"{text} {SEE_STATUS}" if len(reasons) > len(examples) else text)


def _one_kind(texts: Mapping[str, str]) -> str:
    """`texts` holds one kind of warning, by slide id."""
    first, *others = texts
    if not others:
        return f"{first}: {texts[first]}."
    if len(set(texts.values())) == 1:
        text = f"{len(texts):,} slides ({some(texts, NAMED_SLIDES)}): {texts[first]}."
    else:
        text = f"{first}: {texts[first]}. The same warning holds for {some(others, NAMED_SLIDES - 1)}."
    return f"{text} {SEE_STATUS}" if len(texts) > NAMED_SLIDES else text


def _mixed_rules(by_rule: Mapping[int, list[str]]) -> Notice:
    newest = max(by_rule)
    older = [slide_id for rule, slides in by_rule.items() if rule != newest for slide_id in slides]
    return Notice(
        "mixed-tissue-rules",
        f"An older tissue rule chose the tiles of {counted(len(older), 'slide')} ({some(older, 3)}), and a newer one "
        f"those of {len(by_rule[newest]):,}. A model could learn that difference; `slidewise retile STORE` removes it.",
    )
