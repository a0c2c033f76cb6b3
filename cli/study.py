"""The command that runs a whole study."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise import probes
from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.engine.training.settings import Hardware


@expand_settings
def study(
    file: Annotated[Path, Argument(metavar="STUDY.toml", help="The data, runs, baselines, probes and tasks.")],
    out: Annotated[Path, Option(help="The folder for the runs, the store and the report; new, or to be resumed.")],
    hardware: Annotated[Hardware, Offer(without=("search", "checkpoint_s"))],
) -> None:
    """Train several methods, embed and probe their snapshots, and rank them in one report. Run it again to resume.

    Example: slidewise study studies/sample.toml --out study/
    """
    from slidewise.cli.display import Display, print_table, warn
    from slidewise.engine.core.text import printable
    from slidewise.probes.report.summary import score_text
    from slidewise.probes.study.conclusions import conclusions
    from slidewise.probes.study.report import place, ranking_table, warnings_of

    with Display() as display:
        findings = probes.run_study(file, out, hardware, display)
    if findings:
        headers, lines = ranking_table(findings)
        ranked = ([place(findings, entry), entry.name, *map(score_text, cells)] for entry, cells in lines)
        print_table(["", "Encoder", *headers], ranked)
        for sentences in conclusions(findings):
            print(printable(sentences))
        warn(*warnings_of(findings))
        print(printable(f"Open {findings.report}"))
        raise Exit(not findings.is_clean)
