"""The commands that read slides: demo, inspect, embed, retile."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from slidewise import engine
from slidewise.cli import options
from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.engine.core.settings import DEFAULT_ENCODER, LOSSY, SPEED, Runtime, Settings

StoreEncoders = Annotated[
    list[str] | None,
    Option(
        "--encoder",
        metavar="NAME",
        help=options.ENCODER_HELP,
        show_default=f"the store's if it has just one, or else {DEFAULT_ENCODER}",
    ),
]
Shard = Annotated[
    str | None,
    Option(metavar="I/N", help="Do only share I of N, so that N jobs can split the slides.", rich_help_panel=SPEED),
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Do the work on the running Ray cluster at this address.", rich_help_panel=SPEED),
]


@expand_settings
def embed(
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The store: a folder, new or from an earlier run.")],
    settings: Settings,
    runtime: Runtime,
    encoders: StoreEncoders = None,
    masks: options.Masks = None,
    regions: options.Regions = None,
    region_classes: options.RegionClasses = None,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
    overwrite: options.Overwrite = False,
    shard: Shard = None,
    ray: Ray = None,
) -> None:
    """Find the tissue, cut tiles, encode them and store the features. Run it again to resume.

    Example: slidewise embed slides/ --out store/ --encoder swin-t --mpp 1.0
    """
    from slidewise.cli.display import Display, print_report, warn

    with Display() as display:
        report = engine.embed(
            inputs,
            out,
            encoders or None,
            settings,
            runtime,
            ray=ray,
            slide_mpp=slide_mpp,
            kind=kind,
            masks=masks,
            regions=regions,
            region_classes=region_classes or (),
            shard=shard,
            overwrite=overwrite,
            observer=display,
        )
    print_report(report)
    if settings.precision in LOSSY:
        for name, agreement in report.agreement.items():
            print(f"{name} in {settings.precision}: {agreement}.", flush=True)
    warn(*report.warnings)
    raise Exit(bool(report.failed))


@expand_settings
def retile(
    store: options.StorePath,
    runtime: Runtime,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="Where an encoder's file of weights is now, if it has been moved.")
    ] = None,
    shard: Shard = None,
    ray: Ray = None,
) -> None:
    """Find the tissue again in slides that an older tissue rule tiled, and embed those whose tiles change.

    Example: slidewise retile store/
    """
    from slidewise.cli.display import Display, print_report, warn

    with Display() as display:
        report = engine.retile(store, runtime, weights=weights, shard=shard, ray=ray, observer=display)
    print_report(report)
    if report.records:
        redone = [record for record in report.records if record.status == "done" and record.id not in report.same_tiles]
        print(f"Embedded again: {len(redone):,}. Same tiles as before: {len(report.same_tiles):,}.", flush=True)
    warn(*report.warnings)
    raise Exit(bool(report.failed))


@expand_settings
def inspect(
    inputs: options.Inputs,
    settings: Annotated[Settings, Offer(without=("icc", "precision"))],
    runtime: Annotated[Runtime, Offer(only=("scratch", "scratch_gb"))],
    encoders: options.Encoders = None,
    masks: options.Masks = None,
    regions: options.Regions = None,
    region_classes: options.RegionClasses = None,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
    as_json: options.Json = False,
) -> None:
    """Show each slide's format, scale and problems, and the tiles and disk that `embed` would need.

    Example: slidewise inspect slides/
    """
    from slidewise.cli.display import Display, print_surveys

    with Display() as display:
        surveys = engine.inspect(
            inputs,
            encoders or DEFAULT_ENCODER,
            settings,
            slide_mpp=slide_mpp,
            kind=kind,
            masks=masks,
            regions=regions,
            region_classes=region_classes or (),
            runtime=runtime,
            observer=display,
        )
    if as_json:
        print(json.dumps([asdict(survey) for survey in surveys], indent=1))
    else:
        print_surveys(surveys)
    raise Exit(any(survey.problem for survey in surveys))


def demo(
    out: Annotated[Path, Option(help="Where the sample, its store and the report go.")] = Path("demo"),
    encoders: options.Encoders = None,
) -> None:
    """Draw four synthetic kidney-like slides, embed them, and write a report on the embeddings.

    Example: slidewise demo --out demo/
    """
    from slidewise.cli.display import Display, print_report, warn
    from slidewise.probes.demo import run_demo

    with Display() as display:
        report, sheet, evaluation = run_demo(out, encoders or DEFAULT_ENCODER, display)
    print_report(report)
    print(f"To see the tiles that were kept, open {sheet}")
    if evaluation:
        print(f"To see how good the embeddings are, open {evaluation.report}")
    warn(*report.warnings)
    raise Exit(bool(report.failed))
