"""The commands that judge a store's embeddings: probe linear, svm, retrieval, tsne and all."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer

from slidewise import probes
from slidewise.cli import options
from slidewise.cli.options import LABELS, SPEED, SPLIT, panel
from slidewise.cli.settings_options import expand_settings
from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes import settings
from slidewise.probes.cohort.settings import MIN_COVER, Protocol, ScoredPart, SplitChoice
from slidewise.probes.settings import Compute, Linear, Probe, Retrieval, Svm, Tsne

EXAMPLE = "Example: slidewise probe {} store/ --labels labels.csv --out report/"

app = Typer(
    name="probe",
    no_args_is_help=True,
    help=f"Say how good the embeddings are, and write a report.\n\n{EXAMPLE.format('all')}",
)


def run(
    chosen: Sequence[Probe],
    store: options.StorePath,
    out: Annotated[Path, Option(help="The folder for report.html, results.json, results.csv and the figures.")],
    encoders: options.StoredEncoders = None,
    labels: Annotated[
        list[Path] | None,
        panel(LABELS, "A table of slides, tiles, patches or patients. Repeat it to join several.", metavar="TABLE"),
    ] = None,
    label_column: options.LabelColumn = None,
    annotations: Annotated[Path | None, panel(LABELS, "A folder of GeoJSON or XML files, named by slide id.")] = None,
    min_cover: Annotated[float, panel(LABELS, "The share of a tile that its class must cover.")] = MIN_COVER,
    background: Annotated[str | None, panel(LABELS, "The class of tiles outside every annotation.")] = None,
    max_tiles: Annotated[int | None, panel(LABELS, "Use a random sample of this many.", show_default="all")] = None,
    split: Annotated[
        SplitChoice, panel(SPLIT, "auto: a supplied split, else by patient, else by slide. random can leak.")
    ] = Protocol.split,
    split_file: Annotated[Path | None, panel(SPLIT, "A split file in CLAM's form.")] = None,
    score_on: Annotated[ScoredPart, panel(SPLIT, "The part of a supplied split to score.")] = Protocol.score_on,
    seed: options.Seed = Protocol.seed,
    examples: Annotated[int, Option(help="Good and bad queries to picture; 0 shows no tissue.")] = settings.EXAMPLES,
    device: options.OneDevice = Compute.device,
    backend: Annotated[settings.BackendName, panel(SPEED, "Of the classifiers and t-SNE.")] = Compute.backend,
    search: Annotated[settings.SearchName, panel(SPEED, "Of retrieval.")] = Compute.search,
) -> None:
    from slidewise.cli.display import note, print_scores, warn
    from slidewise.engine.core.text import printable
    from slidewise.probes.report import summary

    if not annotations and (background or min_cover != MIN_COVER):
        raise SlidewiseError("--background and --min-cover need --annotations.")
    protocol, compute = Protocol(split, score_on, seed), Compute(device=device, backend=backend, search=search)
    regions = annotations and probes.Annotations(annotations, min_cover, background)
    dataset = probes.from_store(
        store, labels or (), regions, encoders=encoders, label_column=label_column, split_file=split_file
    ).sample(max_tiles, seed)
    done = probes.evaluate(dataset, out, chosen, protocol, compute, examples, note)
    results = list(done.results.values())
    for result in results:
        if result.rows:
            print(f"\n{summary.TITLES[result.probe]}")
            print_scores(*summary.headline(result))
    splits, warnings = summary.statements(results)
    warn(*warnings)
    print("", *splits, printable(f"Open {done.report}"), sep="\n")
    raise Exit(not all(result.converged for result in results))


def command(name: str, summary: str, *kinds: type[Probe]) -> None:
    """Register `run` with the options of these probes."""

    def invoke(**given: Any) -> None:
        run([given.pop(kind.name) for kind in kinds], **given)

    own = [inspect.Parameter(kind.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for kind in kinds]
    shared = list(inspect.signature(run).parameters.values())[1:]
    with_options = expand_settings(options.taking([*shared[:2], *own, *shared[2:]], invoke))
    app.command(name, help=f"{summary}\n\n{EXAMPLE.format(name)}")(with_options)


command("linear", "Logistic regression with more and more of the labels.", Linear)
command("svm", "An RBF support vector machine, cross-validated.", Svm)
command("retrieval", "Whether each tile's nearest tiles share its class.", Retrieval)
command("tsne", "A map of the tiles, coloured by class and by slide.", Tsne)
command("all", "All four probes, in one report.", Linear, Svm, Retrieval, Tsne)


COMMANDS = (app,)
