"""What a study found, and how it ranks its encoders."""

from dataclasses import dataclass, field
from pathlib import Path

from slidewise.engine.training.runs.report import Run
from slidewise.probes.scoring.results import Result, Row
from slidewise.probes.study.config import Study
from slidewise.probes.study.holdout import Holdout


@dataclass(frozen=True)
class Candidate:
    """One encoder of the study: a run's snapshot, or a baseline."""

    run: str  # the run's name, or the baseline's
    epoch: int | None  # None for a baseline
    spec: str
    folder: str  # in the study's store

    @property
    def name(self) -> str:
        """What the report calls it."""
        return self.run if self.epoch is None else f"{self.run}, epoch {self.epoch}"


@dataclass(frozen=True)
class TaskScores:
    """One downstream task's scores for the chosen candidates, with what it says of its split and its warnings."""

    task: str
    rows: list[Row]
    statements: list[str]
    warnings: list[str]
    differences: list[Row] = field(default_factory=list)
    by_site: list[Row] = field(default_factory=list)


@dataclass
class Findings:
    """All that a study found. `ranking` is its conclusion, and `report` the path of its page."""

    study: Study
    holdout: Holdout
    runs: dict[str, Run]
    candidates: list[Candidate]
    validation: Result  # the linear probe of every candidate, with all the labels that the study uses
    scale: str  # of the tiles, in words
    results: dict[str, Result] = field(default_factory=dict)  # by probe, on test
    tasks: dict[str, TaskScores] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # the slides that were left out, and why
    report: Path = Path()

    def score(self, candidate: Candidate, on: str = "test") -> Row | None:
        """The ranking's metric on "test" or "val", at the largest label fraction. None if the fit did not converge."""
        rows = (self.validation if on == "val" else self.results["linear"]).find(self.study.rank_by, candidate.name)
        return rows[-1] if rows and rows[-1].converged else None

    def mean(self, candidate: Candidate, on: str) -> float:
        """The value of `score`, by which candidates are sorted; -1 where there is none."""
        row = self.score(candidate, on)
        return row.value.mean if row else -1

    def best_first(self, candidates: list[Candidate], on: str) -> list[Candidate]:
        """Sort by the score on "test" or "val". Equal scores keep their order, so the earlier snapshot wins."""
        return sorted(candidates, key=lambda candidate: self.mean(candidate, on), reverse=True)

    def of_run(self, name: str) -> list[Candidate]:
        """A run's snapshots in order, or the one baseline of that name."""
        return [candidate for candidate in self.candidates if candidate.run == name]

    @property
    def chosen(self) -> list[Candidate]:
        """Each run's best snapshot on val, and the baselines."""
        names = dict.fromkeys(candidate.run for candidate in self.candidates)
        return [self.best_first(self.of_run(name), "val")[0] for name in names]

    @property
    def ranking(self) -> list[Candidate]:
        """The chosen candidates, from the best on test to the worst."""
        return self.best_first(self.chosen, "test")

    def rank(self, candidate: Candidate) -> int:
        """Its place in the ranking, from 1. Candidates with the same test score share a place."""
        return 1 + sum(self.mean(other, "test") > self.mean(candidate, "test") for other in self.chosen)

    def gap(self, candidate: Candidate, other: Candidate) -> Row | None:
        """The paired difference of the ranking's metric on test."""
        return self.results["linear"].difference(self.study.rank_by, candidate.name, other.name)

    @property
    def is_clean(self) -> bool:
        """Whether no slide failed, no run collapsed, and every fit converged."""
        converged = all(result.converged for result in (self.validation, *self.results.values()))
        return converged and not self.failed and not any(run.collapsed for run in self.runs.values())
