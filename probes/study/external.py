"""Score the saved models of a study's `mil` task on another cohort."""

import hashlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.core.settings import Runtime
from slidewise.probes.mil.settings import OWN, Mil
from slidewise.probes.predict.run import predict
from slidewise.probes.report import summary
from slidewise.probes.report.sections import scoring_notes
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.rows import Scored, paired_differences
from slidewise.probes.scoring.saved import model_file
from slidewise.probes.study.config import Study
from slidewise.probes.study.embedding import embed_cohort
from slidewise.probes.study.findings import Candidate, TaskScores


def score_external(
    study: Study, task: str, candidates: Sequence[Candidate], run: Path, out: Path, runtime: Runtime, observer: Observer
) -> tuple[TaskScores, dict[str, str]]:
    """The scores under the store's names for the encoders, and why any slide failed.

    Args:
        study: Gives the other cohort, and how slides are tiled.
        task: The name of the task.
        candidates: The encoders that its models were trained on. Each slide is decoded once for all of them.
        run: The task's folder, with its models.
        out: The folder for the cohort's store, and for each model's predictions and report.
        runtime: The device and the decoder.
        observer: Hears of the progress and of warnings.
    """
    cohort = study.externals[task]
    _, settings = study.tasks[task]
    assert isinstance(settings, Mil)
    study_folder = out.parent.parent
    embedded = embed_cohort(cohort, candidates, study.tiles, out, study_folder, runtime, observer)
    results: list[Result] = []
    encoders = dict.fromkeys(candidate.folder for candidate in candidates)
    models = settings.for_each_model()
    for encoder, (name, own) in product(encoders, models.items()):
        model = run / model_file(encoder, name if len(models) > 1 else None)
        # A folder of predictions belongs to one model, and a task is trained again when its labels change.
        folder = out / f"{encoder}-{name}-{hashlib.sha256(model.read_bytes()).hexdigest()[:8]}"
        network = own.models[0] if str(own.model).startswith(OWN) else None
        options = {"labels": cohort.labels, "network": network, "observer": observer, **cohort.scoring()}
        result = predict(model, embedded.store, folder, runtime=runtime, **options).result
        assert result
        results.append(result)

    scores = TaskScores(
        "mil",
        [row for result in results for row in result.rows],
        *summary.statements(results),
        by_site=[row for result in results for row in result.by_site],
    )
    scores.statements.extend(scoring_notes(results[0]))
    if len({result.dataset.slides.names for result in results}) == 1:
        paired = {entry: Scored([], own) for result in results for entry, own in result.paired.items()}
        scores.differences.extend(paired_differences(paired))
    else:
        scores.warnings.append(Notice("not-paired", "The models were scored on different slides, so are not paired."))
    return scores, {record.id: str(record.reason) for record in embedded.failed}
