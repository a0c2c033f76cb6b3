"""The commands that judge a store's embeddings: probe linear, svm, retrieval, tsne and all."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Exit, Option, Typer

from slidewise import probes
from slidewise.cli import options
from slidewise.cli.options import LABELS, SPEED, SPLIT, panel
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
    protocol, compute = Protocol(split, score_on, seed), Compute(device, backend, search)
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


def command(name: str, summary: str, *makers: Callable[..., Probe]) -> None:
    """Register `run` with the options of these probes."""
    own = [list(inspect.signature(maker).parameters.values()) for maker in makers]

    def invoke(**given: Any) -> None:
        run([maker(*(given.pop(p.name) for p in taken)) for maker, taken in zip(makers, own, strict=True)], **given)

    shared = list(inspect.signature(run).parameters.values())[1:]
    parameters = [*shared[:2], *(p for each in own for p in each), *shared[2:]]
    app.command(name, help=f"{summary}\n\n{EXAMPLE.format(name)}")(options.taking(parameters, invoke))


def numbers(text: str, kind: type, option: str) -> tuple[Any, ...]:
    try:
        return tuple(map(kind, text.replace(",", " ").split()))
    except ValueError as error:
        raise BadParameter(f"{text!r} is not a list of numbers, separated by commas.", param_hint=option) from error


def listed(values: Sequence[float]) -> str:
    return ",".join(map(str, values))


def linear(
    fractions: Annotated[
        str | None, Option(help="Shares of the labels to train on.", show_default=listed(settings.FRACTIONS))
    ] = None,
    draws: Annotated[int, Option(help="Random draws of each fraction.")] = Linear.draws,
    linear_c: Annotated[float, Option(help="The inverse strength of the L2 penalty.")] = Linear.c,
    max_iterations: Annotated[int, Option(help="Before a fit counts as not converged.")] = Linear.max_iterations,
) -> Linear:
    shares = None if fractions is None else numbers(fractions, float, "--fractions")
    return Linear(shares, draws, linear_c, max_iterations=max_iterations)


def svm(
    folds: Annotated[int, Option(help="Of the cross-validation.")] = Svm.folds,
    svm_c: Annotated[float, Option(help="The SVM's C.")] = Svm.c,
) -> Svm:
    return Svm(folds, svm_c)


def retrieval(
    k: Annotated[str, Option("-k", "--k", help="The numbers of neighbours to score.")] = listed(Retrieval.ks),
    max_queries: Annotated[int, Option(help="Beyond this, the queries are a sample.")] = Retrieval.max_queries,
) -> Retrieval:
    return Retrieval(numbers(k, int, "-k"), max_queries)


def tsne(
    points: Annotated[int, Option(help="Random tiles to map.")] = Tsne.points,
    perplexity: Annotated[float, Option(help="About how many neighbours each tile heeds.")] = Tsne.perplexity,
) -> Tsne:
    return Tsne(points, perplexity)


command("linear", "Logistic regression with more and more of the labels.", linear)
command("svm", "An RBF support vector machine, cross-validated.", svm)
command("retrieval", "Whether each tile's nearest tiles share its class.", retrieval)
command("tsne", "A map of the tiles, coloured by class and by slide.", tsne)
command("all", "All four probes, in one report.", linear, svm, retrieval, tsne)


COMMANDS = (app,)
