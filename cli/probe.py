"""The commands that judge a store's embeddings: probe linear, svm, retrieval, robustness, tsne and all."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer

from slidewise import probes
from slidewise.cli import options
from slidewise.cli.settings_options import expand_settings
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import LABELS, SPLIT
from slidewise.engine.core.validation import setting, settings_class
from slidewise.probes.cohort.settings import MIN_COVER, Protocol, TableOptions
from slidewise.probes.solvers.settings import EXAMPLES, Compute, Linear, Probe, Retrieval, Robustness, Svm, Tsne

EXAMPLE = "Example: slidewise probe {} store/ --labels labels.csv --out report/"

app = Typer(
    name="probe",
    no_args_is_help=True,
    help=f"Say how good the embeddings are, and write a report.\n\n{EXAMPLE.format('all')}",
)


@settings_class
class ProbedTiles:
    """Which tiles are probed, and where their classes come from: the arguments of `from_store` and `sample`."""

    labels: tuple[Path, ...] = setting(
        (), "A table of slides, tiles, patches or patients. Repeat it to join several.", panel=LABELS, metavar="TABLE"
    )
    annotations: Path | None = setting(
        None, "A folder of GeoJSON, XML or HALO annotations, named by slide id.", panel=LABELS, metavar="DIR"
    )
    min_cover: float = setting(MIN_COVER, "The share of a tile that an annotated class must cover.", panel=LABELS)
    background: str | None = setting(
        None, "The class of the tiles that lie outside every annotation.", panel=LABELS, metavar="CLASS"
    )
    max_tiles: int | None = setting(None, "Probe a random sample of this many tiles.", panel=LABELS, default_text="all")
    split_file: Path | None = setting(None, "A split file in CLAM's form.", panel=SPLIT, metavar="FILE")

    def __post_init__(self) -> None:
        if not self.annotations and (self.background or self.min_cover != MIN_COVER):
            raise SlidewiseError("--background and --min-cover need --annotations.")


def run(
    chosen: Sequence[Probe],
    store: options.StorePath,
    out: Annotated[Path, Option(help="The folder for report.html, results.json, results.csv and the figures.")],
    tiles: ProbedTiles,
    table: TableOptions,
    protocol: Protocol,
    compute: Compute,
    encoders: options.StoredEncoders = None,
    examples: Annotated[
        int, Option(help="Number of good and of bad retrieval queries that are pictured. 0 keeps tissue out.")
    ] = EXAMPLES,
) -> None:
    """Run the `chosen` probes. The other parameters become the options that all the probe commands share."""
    from slidewise.cli.display import Display, print_scores
    from slidewise.engine.core.text import printable
    from slidewise.probes.report import summary
    from slidewise.probes.report.conclusions import conclusion

    annotations = tiles.annotations and probes.Annotations(tiles.annotations, tiles.min_cover, tiles.background)
    dataset = probes.from_store(
        store, tiles.labels, annotations, encoders=encoders, split_file=tiles.split_file, **table.table_options()
    )
    done = probes.evaluate(
        dataset.sample(tiles.max_tiles, protocol.seed), out, chosen, protocol, compute, examples, Display()
    )
    results = list(done.results.values())
    for result in results:
        if result.rows:
            print(f"\n{summary.heading(result)}")
            print_scores(*summary.headline(result))
    statements, _ = summary.statements(results)
    print()
    for line in (*filter(None, map(conclusion, results)), *statements, f"Open {done.report}"):
        print(printable(line))
    raise Exit(not all(result.converged for result in results))


def command(name: str, summary: str, *kinds: type[Probe]) -> None:
    """Register `run` under `name`, with the options of these kinds of probe."""

    def invoke(**given: Any) -> None:
        run([given.pop(kind.name) for kind in kinds], **given)

    own = [inspect.Parameter(kind.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for kind in kinds]
    store, out, *shared = list(inspect.signature(run).parameters.values())[1:]
    invoke.__signature__ = inspect.Signature([store, out, *own, *shared])  # type: ignore[attr-defined]
    app.command(name, help=f"{summary}\n\n{EXAMPLE.format(name)}")(expand_settings(invoke))


command("linear", "Logistic regression with more and more of the labels.", Linear)
command("svm", "An RBF support vector machine, cross-validated.", Svm)
command("retrieval", "Whether each tile's nearest tiles, or each slide's nearest slides, share its class.", Retrieval)
command("robustness", "Whether the class or the site decides which tiles are near. It needs sites.", Robustness)
command("tsne", "A map of the tiles, coloured by class and by slide.", Tsne)
command("all", "The linear probe, the SVM, retrieval and t-SNE, in one report.", Linear, Svm, Retrieval, Tsne)
