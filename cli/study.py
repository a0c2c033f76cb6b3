"""The command that runs a whole study."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise import probes
from slidewise.cli import training
from slidewise.engine.training.settings import Hardware


def study(
    file: Annotated[Path, Argument(metavar="STUDY.toml", help="The data, runs, baselines, probes and tasks.")],
    out: Annotated[Path, Option(help="The folder for the runs, the store and the report; new, or to be resumed.")],
    device: training.DeviceOption = Hardware.device,
    precision: training.PrecisionOption = Hardware.precision,
    decoder: training.DecoderOption = Hardware.decoder,
    augment: training.AugmentOption = Hardware.augment,
    compile: training.CompileOption = Hardware.compile,
) -> None:
    """Train several methods, embed and probe their snapshots, and rank them in one report. Run it again to resume.

    Example: slidewise study studies/sample.toml --out study/
    """
    from slidewise.cli.display import Display, print_table, warn
    from slidewise.engine.core.text import printable
    from slidewise.probes.report.summary import score_text
    from slidewise.probes.study.report import ranking_table, warnings_of

    with Display() as display:
        findings = probes.run_study(file, out, Hardware(device, precision, decoder, augment, compile=compile), display)
    if findings:
        headers, lines = ranking_table(findings)
        print_table(["Encoder", *headers], ([entry.name, *map(score_text, cells)] for entry, cells in lines))
        warn(*warnings_of(findings))
        print(printable(f"Open {findings.report}"))
        raise Exit(not findings.is_clean)


COMMANDS = (study,)
