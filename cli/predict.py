"""The command that applies a saved model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.engine.core.settings import LABELS, Runtime
from slidewise.probes.predict.settings import Reading, Scoring


@expand_settings
def predict(
    run: Annotated[
        Path, Argument(metavar="RUN", help="The --out of `probe linear`, `mil` or `finetune`, or one model's file.")
    ],
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Slides, folders of slides or patches, manifests, or one store.")
    ],
    out: Annotated[Path, Option(help="The folder for the tables, overlays, GeoJSON and report.")],
    reading: Reading,
    scoring: Annotated[Scoring, Offer(without=("split_column",))],
    runtime: Annotated[Runtime, Offer(only=("device", "batch", "threads", "timeout_s", "scratch", "scratch_gb"))],
    encoder: Annotated[
        str | None, Option(metavar="NAME", help="The encoder whose model to apply, where the run has several.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The model to apply, where a run of `mil` compared several.")
    ] = None,
    network: Annotated[
        str | None,
        Option(
            metavar="py:MODULE:CLASS", help="Your own MIL network, if the model was trained with one. Its code runs."
        ),
    ] = None,
    labels: Annotated[
        list[Path] | None,
        Option(
            help="A table of slides or patients to score the model against, with a report. Repeat it to join several.",
            metavar="TABLE",
            rich_help_panel=LABELS,
        ),
    ] = None,
) -> None:
    """Apply a saved model to new slides or images, and score it if you have their labels. Run it again to resume.

    Example: slidewise predict run/ new_slides/ --out predictions/
    """
    from slidewise.cli.display import Display, print_scores
    from slidewise.engine.core.text import printable
    from slidewise.probes.predict import predict as apply
    from slidewise.probes.report import summary

    with Display() as display:
        predictions = apply(
            run,
            inputs,
            out,
            reading,
            runtime,
            labels=labels,
            encoder=encoder,
            model=model,
            network=network,
            observer=display,
            **asdict(scoring),
        )
    counts = f"{predictions.done:,} done"
    if predictions.failed:
        counts += f", {len(predictions.failed):,} not done"
    print(printable(f"{counts}: {predictions.table}"))
    if predictions.result:
        from slidewise.probes.report.measured import findings  # which imports matplotlib's figures

        print_scores(*summary.headline(predictions.result))
        for line in (*findings(predictions.result), f"Open {predictions.report}"):
            print(printable(line))
    raise Exit(1 if predictions.failed else 0)
