"""A study's one report: the ranking first, then how each run got there, then the chosen encoders in detail."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidewise.engine.core.progress import Notice, code_of
from slidewise.engine.core.text import some
from slidewise.engine.inputs.source import part_of
from slidewise.probes.report import files, summary
from slidewise.probes.report.folder import PAGE, TABLE, ReportFolder
from slidewise.probes.report.markup import Html, folding, page, table, tag
from slidewise.probes.report.opening import Opening, data_text, target_text
from slidewise.probes.report.sections import (
    FOOTER,
    Figures,
    cell,
    class_table,
    grid_table,
    interval_notes,
    section,
    site_table,
)
from slidewise.probes.scoring.results import Result, Row
from slidewise.probes.scoring.sites import SITE_WARNING
from slidewise.probes.solvers.settings import EXAMPLES
from slidewise.probes.study import figures
from slidewise.probes.study.conclusions import conclusions, task_metrics
from slidewise.probes.study.findings import Candidate, Findings, TaskScores

SPLIT = "split.csv"
FILES = (SPLIT,)
COLUMNS = (*files.COLUMNS[:2], "run", "epoch", *files.COLUMNS[2:])
QUESTION = "Which encoder gives the best features for these slides, and did training help?"


def write_report(findings: Findings, folder: ReportFolder) -> Path:
    """Publish the study's page and tables, and return the page's path."""
    drawn = Figures()
    warnings = warnings_of(findings)
    opening = _opening(findings, warnings)
    html = page(findings.study.title, opening.html(), *_content(findings, drawn), FOOTER)
    candidates = {candidate.name: candidate for candidate in findings.candidates}

    def listed(probe: str, rows: list[Row]) -> list[dict[str, Any]]:
        return [{"probe": probe, **row.as_dict(), **_about(candidates[row.encoder])} for row in rows]

    rows = [row for name, result in findings.results.items() for row in listed(name, result.rows)]
    rows += [row for name, task in findings.tasks.items() for row in listed(name, task.rows)]
    plan = findings.results["linear"].design
    chosen: dict[str, Result | TaskScores] = {
        **{name: _only(result, findings.chosen) for name, result in findings.results.items()},
        **findings.tasks,
    }
    document = {
        "title": findings.study.title,
        **opening.as_dict(),
        "split": {"kept_apart": plan and plan.kept_apart, "statement": findings.holdout.statement},
        "warnings": warnings,
        **findings.validation.dataset.summary(),
        "classes": findings.validation.dataset.labels.names,
        "rank_by": findings.study.rank_by,
        "ranking": [_ranked(findings, candidate) for candidate in findings.ranking],
        "probes": {name: files.about(result) for name, result in findings.results.items()},
        "rows": rows,
        "validation": listed("linear", findings.validation.rows),
        "differences": [{"probe": name, **row.as_dict()} for name, own in chosen.items() for row in own.differences],
        "by_site": [row for name, own in chosen.items() for row in listed(name, own.by_site)],
    }
    split = (
        (f"{part_of(name) or name}/{patch}" if patch else name, part)
        for (name, patch), part in findings.holdout.splits.items()
    )
    content = drawn | {SPLIT: files.csv_bytes(("id", "split"), split), TABLE: files.rows_csv(rows, COLUMNS)}
    for name, result in findings.results.items():
        if result.things == "slides":
            content[f"{name}-{files.NEAREST_SLIDES}"] = files.nearest_slides_csv(result)
    return folder.publish_report(document, content | {PAGE: html})


def _opening(findings: Findings, warnings: list[str]) -> Opening:
    dataset = findings.validation.dataset
    source = some([Path(path).name for path in findings.study.data.inputs], 3)
    of_tasks = [
        Notice(SITE_WARNING, f"Task {name}: {text}")
        for name, task in findings.tasks.items()
        for text in task.warnings
        if code_of(text) == SITE_WARNING
    ]
    return Opening(
        question=QUESTION if findings.runs else "Which encoder gives the best features for these slides?",
        data=data_text(dataset, "tiles", source),
        target=target_text(dataset),
        scale=findings.scale,
        found=conclusions(findings),
        statements=[findings.holdout.statement],
        warnings=[*warnings, *of_tasks],
    )


def warnings_of(findings: Findings) -> list[str]:
    """All that the reader of a study must be warned of, apart from the warnings of its tasks."""
    warnings: list[str] = []
    for name, run in findings.runs.items():
        if run.collapsed:
            warnings.append(Notice("collapse", f"{name} COLLAPSED: {run.collapsed}."))
    for name, why in findings.failed.items():
        warnings.append(Notice("left-out", f"{name} failed, and is left out: {why}"))
    damaged = {tile for run in findings.runs.values() for tile in run.damaged}
    if damaged:
        text = f"Training passed over {len(damaged):,} unreadable tile(s), such as {min(damaged)}."
        warnings.append(Notice("unreadable-tiles", text))
    warnings += findings.holdout.warnings
    sizes = [training.size for _, training in findings.study.runs.values() if training.size]
    if findings.study.baselines and sizes:
        text = f"The runs embed at {sizes[0]} px, and each baseline at its own size: compare with epoch 0."
        warnings.append(Notice("other-input-size", text))
    unused = int((findings.validation.dataset.splits.codes < 0).sum())
    if unused:
        text = f"{unused:,} labelled tiles are in no part of the split, and are not scored."
        warnings.append(Notice("unused-rows", text))
    # Each probe warns that it leaves out val or test, but a study uses both.
    _, of_probes = summary.statements([*findings.results.values(), findings.validation])
    on_sites = [warning for warning in of_probes if code_of(warning) == SITE_WARNING]  # val's repeats that of test
    of_probes = [warning for warning in of_probes if warning not in on_sites[1:]]
    return warnings + [warning for warning in of_probes if code_of(warning) != "unused-rows"]


def ranking_table(findings: Findings) -> tuple[list[str], list[tuple[Candidate, list[Row | None]]]]:
    """The headers after the encoder's, and the cells of each candidate. Gaps are paired on the same tiles and draws."""
    ranking = findings.ranking
    metric = findings.study.rank_by
    lines = []
    for candidate in ranking:
        start = findings.of_run(candidate.run)[0]
        gaps = [findings.gap(candidate, other) for other in (ranking[0], start)]
        lines.append((candidate, [findings.score(candidate, "val"), findings.score(candidate), *gaps]))
    name = summary.title(metric)
    return [f"{name} on val", f"{name} on test", "Against the first", "Against its epoch 0"], lines


def place(findings: Findings, candidate: Candidate) -> str:
    """Its place in the ranking, such as 2, or =2 in a tie."""
    ranks = list(map(findings.rank, findings.chosen))
    rank = findings.rank(candidate)
    return f"={rank}" if ranks.count(rank) > 1 else str(rank)


def _content(findings: Findings, drawn: Figures) -> Iterator[Html]:
    linear = findings.results["linear"]
    yield tag("h2", "Ranking")
    yield tag(
        "p",
        f"By the linear probe with {summary.percent(linear.rows[-1].fraction or 1)} of the labels. Each run's snapshot "
        "was chosen on val alone. Small figures are 95% intervals; a bold gap's excludes zero. Each run was trained "
        "once, so another seed may change the order of close scores.",
    )
    headers, lines = ranking_table(findings)
    ranked = ([place(findings, candidate), candidate.name, *map(cell, cells)] for candidate, cells in lines)
    yield table(["", "Encoder", *headers], ranked)
    yield class_table(linear)
    if findings.runs:
        yield tag("h2", "By epoch")
        caption = (
            "Means over the draws. The dashed line is the snapshot that val chose: do not choose another by these."
        )
        yield tag("figure", drawn.add("accuracy-by-epoch", figures.by_epoch, findings), tag("small", caption))
        yield tag("figure", drawn.add("losses", figures.losses, findings))
        every = ([e.name, cell(findings.score(e, "val")), cell(findings.score(e))] for e in findings.candidates)
        yield folding("Every snapshot's score", table(["Encoder", "Val", "Test"], every))
    if maps := findings.results.get("tsne"):
        yield tag("h2", "t-SNE by epoch")
        yield tag("p", maps.method)
        groups = {name: findings.of_run(name) for name in findings.runs}
        groups["baselines "] = [candidate for candidate in findings.candidates if candidate.epoch is None]
        for name, candidates in groups.items():
            if candidates:
                yield tag("figure", drawn.add(f"tsne-{name.strip()}", figures.maps, findings, candidates))
    for result in findings.results.values():
        if result.rows:
            yield from section(_only(result, findings.chosen), drawn, EXAMPLES)
    for name, task in findings.tasks.items():
        yield from _task(name, task)


def _task(name: str, task: TaskScores) -> Iterator[Html]:
    rows = [row for row in task.rows if row.label is None]
    metrics = task_metrics(task)
    yield tag("h2", f"Task: {name}")
    yield tag("p", " ".join(task.statements), f" Its own reports and models are in tasks/{name}/.", style="split")
    yield from (tag("p", text, style="warning") for text in task.warnings)
    if rows:
        yield grid_table(summary.grid(rows, metrics))
        yield tag("p", " ".join(interval_notes(rows)))
    if task.differences:
        yield folding("Paired differences", grid_table(summary.grid(task.differences, metrics)))
    if task.by_site:
        yield site_table(task.by_site, metrics, len({row.site for row in task.by_site}))


def _only(result: Result, candidates: list[Candidate]) -> Result:
    names = [candidate.name for candidate in candidates]

    def kept(by_encoder: Any) -> dict[str, Any]:
        return {name: value for name, value in by_encoder.items() if name in names}

    return replace(
        result,
        dataset=replace(result.dataset, features=kept(result.dataset.features)),
        rows=[row for row in result.rows if row.encoder in names],
        differences=[row for row in result.differences if row.encoder in names and row.minus in names],
        details=result.details | {"marginal_benefit": kept(result.details.get("marginal_benefit", {}))},
        by_site=[row for row in result.by_site if row.encoder in names],
        confusions=kept(result.confusions),
        calibrations=kept(result.calibrations),
    )


def _about(candidate: Candidate) -> dict[str, Any]:
    return {"run": candidate.run} | ({} if candidate.epoch is None else {"epoch": candidate.epoch})


def _ranked(findings: Findings, candidate: Candidate) -> dict[str, Any]:
    rows = {on: findings.score(candidate, on) for on in ("val", "test")}
    scores = {on: row.value.mean if row else None for on, row in rows.items()}
    return {
        "rank": findings.rank(candidate),
        "encoder": candidate.name,
        **_about(candidate),
        **scores,
        "spec": candidate.spec,
        "store_folder": candidate.folder,
    }
