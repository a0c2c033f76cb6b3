"""How every report opens: what was asked and what was found, so that the page can be read without its folder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from slidewise.engine.core.progress import code_of
from slidewise.engine.core.text import counted, some
from slidewise.probes.cohort.dataset import FittedOn
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.report import summary
from slidewise.probes.report.conclusions import conclusion
from slidewise.probes.report.markup import Html, join, tag
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.sites import SITE_WARNING


@dataclass(frozen=True)
class Opening:
    """The first lines of a report."""

    question: str
    data: str
    target: str
    scale: str
    found: Sequence[str]  # the conclusions, in sentences
    statements: Sequence[str] = ()  # on the columns that were read, and on the split
    warnings: Sequence[str] = ()
    day: date = field(default_factory=date.today)

    def html(self) -> Html:
        """For the top of a page. A warning that the site predicts the label comes before all else."""
        first = [text for text in self.warnings if code_of(text) == SITE_WARNING]
        facts = {"Data": self.data, "Target": self.target, "Scale": self.scale, "Date": self.day.isoformat()}
        lines = (tag("tr", tag("th", name), tag("td", text)) for name, text in facts.items() if text)
        return join(
            [
                *(tag("p", tag("strong", text), style="warning") for text in first),
                tag("p", tag("strong", self.question)),
                *(tag("p", text, style="found") for text in self.found),
                tag("table", *lines, style="asked"),
                *(tag("p", text, style="split") for text in self.statements),
                *(tag("p", text, style="warning") for text in self.warnings if text not in first),
            ]
        )

    def as_dict(self) -> dict[str, Any]:
        """The same, as keys of results.json."""
        asked = {"question": self.question, "data": self.data, "target": self.target, "scale": self.scale}
        return {"asked": asked, "found": list(self.found), "date": self.day.isoformat()}


def opening_of(results: Sequence[Result], question: str) -> Opening:
    """The opening of a report on some results of one dataset. `question` is what the report answers."""
    dataset = results[0].dataset
    statements, warnings = summary.statements(results)
    found = [text for text in map(conclusion, results) if text]
    data = data_text(dataset, results[0].things, dataset.source)
    return Opening(question, data, target_text(dataset), scale_text(dataset.made_by), found, statements, warnings)


def data_text(cohort: Cohort, things: str, source: str = "") -> str:
    """How many rows, slides, patients and sites there are. `things` names the rows, and `source` their folder."""
    counts = {things: len(cohort)}
    if things == "tiles" and cohort.slides.names:
        counts["slides"] = len(cohort.slides.names)
    for name, column in (("patients", cohort.patients), ("sites", cohort.sites)):
        if column.names:
            counts.setdefault(name, len(column.names))
    text = ", ".join(counted(count, name.removesuffix("s"), name) for name, count in counts.items())
    return f"{text}, from {source!r}" if source else text


def target_text(cohort: Cohort) -> str:
    """What is predicted, with its classes."""
    return ": ".join(filter(None, (cohort.target, some(cohort.labels.names, 10))))


def scale_text(made_by: Mapping[str, FittedOn]) -> str:
    """The size and the scale of the tiles, as the store records them."""
    return "; ".join(dict.fromkeys(_scales(made_by))) or "not recorded"


def _scales(made_by: Mapping[str, FittedOn]) -> Iterator[str]:
    for made in made_by.values():
        tile, mpp = made.settings.get("tile"), made.settings.get("mpp")
        if made.patches:
            yield "patch images, at their own scale"
        elif tile and mpp:
            yield f"tiles of {tile} px at {mpp:g} µm per pixel"
