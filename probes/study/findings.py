"""What a study found, and how it ranks its encoders."""

from dataclasses import dataclass, field
from pathlib import Path

from slidewise.engine.training.report import Run
from slidewise.probes.scoring.results import Result, Row
from slidewise.probes.study.config import Study
from slidewise.probes.study.holdout import Holdout


@dataclass(frozen=True)
class Entry:
    """One encoder of the study: a run's snapshot, or a baseline."""

    run: str  # the run's name, or the baseline's
    epoch: int | None  # None for a baseline
    spec: str
    folder: str  # in the study's store

    @property
    def name(self) -> str:
        return self.run if self.epoch is None else f"{self.run}, epoch {self.epoch}"


@dataclass(frozen=True)
class TaskScores:
    task: str
    rows: list[Row]
    statements: list[str]
    warnings: list[str]


@dataclass
class Findings:
    study: Study
    holdout: Holdout
    runs: dict[str, Run]
    entries: list[Entry]
    validation: Result  # the linear probe of every entry, with all the labels that the study uses
    results: dict[str, Result] = field(default_factory=dict)  # by probe, on test
    tasks: dict[str, TaskScores] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # the slides that were left out, and why
    report: Path = Path()

    def score(self, entry: Entry, on: str = "test") -> Row | None:
        """The ranking's metric at the largest fraction, where the fit converged."""
        rows = (self.validation if on == "val" else self.results["linear"]).find(self.study.rank_by, entry.name)
        return rows[-1] if rows and rows[-1].converged else None

    def best_first(self, entries: list[Entry], on: str) -> list[Entry]:
        """Equal scores keep their order, so the earlier snapshot wins."""
        return sorted(entries, key=lambda entry: -row.value.mean if (row := self.score(entry, on)) else 1)

    def of_run(self, name: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.run == name]

    @property
    def chosen(self) -> list[Entry]:
        """Each run's best snapshot on val, and the baselines."""
        names = dict.fromkeys(entry.run for entry in self.entries)
        return [self.best_first(self.of_run(name), "val")[0] for name in names]

    @property
    def ranking(self) -> list[Entry]:
        return self.best_first(self.chosen, "test")

    @property
    def is_clean(self) -> bool:
        converged = all(result.converged for result in (self.validation, *self.results.values()))
        return converged and not self.failed and not any(run.collapsed for run in self.runs.values())
