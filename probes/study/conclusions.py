"""What a study found, in words: which encoder won, whether training helped, and what each task scored."""

from collections import defaultdict
from collections.abc import Iterator

from slidewise.probes.report import summary
from slidewise.probes.report.conclusions import comparison, conclusion, score_sentence, value_text
from slidewise.probes.study.findings import Findings, TaskScores

TASK_METRICS = {"detect": ("f1", "precision", "recall"), "segment": ("dice",)}


def conclusions(findings: Findings) -> list[str]:
    """A short paragraph for the ranking, for the training, for each further probe and for each task."""
    paragraphs = [
        " ".join(_winner(findings)),
        " ".join([*(_training(findings, name) for name in findings.runs), *_identical(findings)]),
        *(conclusion(result) for name, result in findings.results.items() if name != "linear"),
        *(_task(name, task) for name, task in findings.tasks.items()),
    ]
    return [text for text in paragraphs if text]


def task_metrics(task: TaskScores) -> list[str]:
    """The columns of a task's table. The first is its main score."""
    present = dict.fromkeys(row.metric for row in task.rows)
    baselines = [metric for metric in present if metric.startswith(summary.SITE_ONLY)]
    return [*(metric for metric in TASK_METRICS.get(task.task, summary.HEADLINE) if metric in present), *baselines]


def _winner(findings: Findings) -> Iterator[str]:
    best, *others = findings.ranking
    row = findings.score(best)
    if row is None:
        yield "No linear probe has converged, so there is no ranking."
        return
    yield f"Linear probe, on the test set: {score_sentence(row)}"
    if others and findings.score(others[0]):
        yield comparison([findings.gap(best, other) for other in others if findings.score(other)])


def _training(findings: Findings, run: str) -> str:
    start = findings.of_run(run)[0]
    chosen = findings.best_first(findings.of_run(run), "val")[0]
    if chosen == start and findings.score(start, "val"):
        return f"Training {run} did not help: no snapshot did better on val than the encoder that it started from."
    gap = findings.gap(chosen, start)
    if gap is None or not gap.converged:
        return f"Whether training {run} helped is not known, since a probe gave no score."
    if not summary.excludes_zero(gap):
        verdict = "made no clear difference"
    else:
        verdict = "helped" if gap.value.mean > 0 else "did harm"
    return f"Training {run} {verdict}: on test, epoch {chosen.epoch} minus epoch 0 is {value_text(gap)}."


def _identical(findings: Findings) -> Iterator[str]:
    """The store has one folder for one set of weights."""
    by_folder = defaultdict(list)
    for candidate in findings.chosen:
        by_folder[candidate.folder].append(candidate.name)
    for names in by_folder.values():
        if len(names) > 1:
            yield f"These are one and the same encoder, and so tie: {'; '.join(names)}."


def _task(name: str, task: TaskScores) -> str:
    metrics = task_metrics(task)
    rows = [row for row in task.rows if row.label is None and [row.metric] == metrics[:1]]
    if not rows:
        return ""
    text = f"Task {name}: {score_sentence(max(rows, key=lambda row: row.value.mean))}"
    return f"{text} It is the highest of {len(rows)} scores." if len(rows) > 1 else text
