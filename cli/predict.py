"""The command that applies a saved model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.engine.core.settings import Runtime
from slidewise.probes.predict.settings import Reading


@expand_settings
def predict(
    run: Annotated[
        Path, Argument(metavar="RUN", help="The --out of `probe linear`, `mil` or `finetune`, or one model's file.")
    ],
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Slides, folders of slides or patches, manifests, or one store.")
    ],
    out: Annotated[Path, Option(help="The folder for the tables, overlays and GeoJSON.")],
    reading: Reading,
    runtime: Annotated[Runtime, Offer(only=("device", "batch", "threads", "timeout_s", "scratch", "scratch_gb"))],
    encoder: Annotated[
        str | None, Option(metavar="NAME", help="The encoder whose model to apply, where the run has several.")
    ] = None,
) -> None:
    """Apply a saved model to new slides or images. Run it again to resume.

    Example: slidewise predict run/ new_slides/ --out predictions/
    """
    from slidewise.cli.display import Display, warn
    from slidewise.engine.core.text import printable
    from slidewise.probes.predict import predict as apply

    with Display() as display:
        predictions = apply(run, inputs, out, reading, runtime, encoder=encoder, observer=display)
    warn(*predictions.warnings)
    counts = f"{predictions.done:,} done"
    if predictions.failed:
        counts += f", {len(predictions.failed):,} not done"
    print(printable(f"{counts}: {predictions.table}"))
    raise Exit(1 if predictions.failed else 0)


COMMANDS = (predict,)
