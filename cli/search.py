"""The commands that search a store by example: index, search."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from slidewise.cli import options
from slidewise.cli.options import panel
from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes import search as library
from slidewise.probes.search.settings import RECALL, Exclude, Indexing, IndexKind, K

if TYPE_CHECKING:
    from slidewise.probes.search import Hit, IndexReport

KEPT, QUERY = "as the index has it, at first", "Query"


def index(
    store: options.StorePath,
    encoder: options.StoredEncoder = None,
    kind: Annotated[
        IndexKind | None, Option(help="auto is exact while the store is small.", show_default=f"{KEPT} auto")
    ] = Indexing.kind,
    recall: Annotated[
        float | None, Option(help=f"The share of the {K} nearest tiles to find.", show_default=f"{KEPT} {RECALL}")
    ] = Indexing.recall,
    rebuild: Annotated[bool, Option("--rebuild", help="Keep nothing of the present index.")] = Indexing.rebuild,
    device: options.OneDevice = Indexing.device,
    seed: options.Seed = Indexing.seed,
    measure: Annotated[
        bool, Option("--measure", help="Measure the recall, even if little has changed.")
    ] = Indexing.measure,
    as_json: options.Json = False,
) -> None:
    """Build the index that makes searches quick, or bring it up to date, and measure its recall.

    Example: slidewise index store/
    """
    from slidewise.cli.display import LOG_EVERY_S, err, warn

    settings, logged = Indexing(kind, recall, rebuild, device, seed, measure), time.monotonic()
    with err.status("Starting.") as status:

        def progress(message: str) -> None:
            nonlocal logged
            status.update(message)
            if not err.is_terminal and time.monotonic() - logged >= LOG_EVERY_S:
                logged = time.monotonic()
                err.print(message)

        report = library.build_index(store, encoder, settings, progress)
    if as_json:
        print(json.dumps(asdict(report) | {"path": str(report.path), "recall": report.recall}, indent=1))
    else:
        print_index(report)
    if report.recall < report.asked_recall:
        advice = "A higher --recall makes queries look further; --kind exact misses nothing."
        warn(f"Recall is below the {report.asked_recall:g} asked for. {advice}")
    end_with(report.unreadable)


def print_index(report: "IndexReport") -> None:
    from rich.filesize import decimal

    from slidewise.cli.display import print_table
    from slidewise.engine.core.text import printable

    if report.rebuilt:
        print(f"The index was built again: {report.rebuilt}.")
    changes = f"{report.added:,} added, {report.removed:,} removed" if report.added or report.removed else "no change"
    if report.resumed:
        changes = "a stopped build, now finished"
    print(
        f"{report.kind.capitalize()} index of {report.tiles:,} tiles in {report.slides:,} slide(s) ({changes}), "
        f"{decimal(report.bytes)}, in {report.seconds:.1f} s: {printable(str(report.path))}"
    )
    rows = (
        (
            f"{r.among} slides",
            f"its {r.left_out}",
            f"{r.recall:.3f}",
            f"{r.error:.3f}",
            r.queries,
            f"{r.milliseconds:.1f}",
        )
        for r in report.recalls
    )
    print_table(("a tile from", "leaving out", f"recall@{K}", "std. error", "queries", "ms"), rows)
    if report.unmeasured:
        print(f"That was measured before {report.unmeasured:,} of the tiles changed. --measure measures it again.")


def search(
    store: options.StorePath,
    image: Annotated[Path | None, panel(QUERY, "Find tiles like this image, which should show about one tile.")] = None,
    slide: Annotated[
        str | None, panel(QUERY, "The query's slide. Alone, it finds slides like it.", metavar="ID")
    ] = None,
    at: Annotated[
        tuple[int, int] | None,
        panel(QUERY, "Find tiles like the one at these level-0 pixels of --slide.", metavar="X Y"),
    ] = None,
    k: Annotated[int, Option("-k", "--k", help="How many hits.")] = K,
    exclude: Annotated[Exclude | None, panel(QUERY, "Leave out --slide, or every slide of its patient.")] = None,
    encoder: options.StoredEncoder = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="For --image: the encoder's weights, if they have moved since `embed`.")
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Read every feature, and use no index.")] = False,
    unchecked: Annotated[
        bool, Option("--no-check-sources", help="Do not look whether the hits' slides have changed since `embed`.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Find the tiles most like an image or a place on a slide, or the slides most like a slide.

    Example: slidewise search store/ --slide case-1 --at 20480 8192 --exclude patient
    """
    from slidewise.cli.display import note, warn
    from slidewise.probes.search.view import patient_doubts

    if (image and at) or (image is None and slide is None) or (image and slide is not None and not exclude):
        raise SlidewiseError("Give one query: --image FILE, or --slide ID --at X Y, or --slide ID for whole slides.")
    archive = library.Archive(store, encoder, weights=weights, exact=exact, check_sources=not unchecked)
    if not exact and (unindexed := archive.unindexed):
        note(f"{len(unindexed):,} slide(s) are not indexed, so they are read in full: see `slidewise index`.")
    if image:
        hits = archive.like_image(image, k, exclude, slide)
    else:
        assert slide is not None
        hits = archive.at(slide, *at, k, exclude) if at else archive.similar_slides(slide, k, exclude)
    print(json.dumps([asdict(hit) for hit in hits], indent=1)) if as_json else print_hits(hits)
    warn(*patient_doubts(hits, exclude))
    if not unchecked and (away := {hit.slide for hit in hits if not hit.source and not hit.path}):
        warn(f"The files of {len(away):,} slide(s) among the hits are out of reach, so they were not checked.")
    end_with(archive.unreadable)


def print_hits(hits: "list[Hit]") -> None:
    from slidewise.cli.display import print_table

    if not hits:
        return print("Nothing is left to search.")
    keys = [key for key in ("slide", "x", "y", "path", "patient") if any(vars(hit)[key] is not None for hit in hits)]
    return print_table(("score", *keys), ((f"{hit.score:.4f}", *(vars(hit)[key] for key in keys)) for hit in hits))


def end_with(unreadable: dict[str, str]) -> None:
    from slidewise.cli.display import alarm

    for slide, why in unreadable.items():
        alarm(f"{slide}: left out: {why}")
    if unreadable:
        raise Exit(1)


COMMANDS = (index, search)
