"""The commands that search a store by example: index, search."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from slidewise.cli import options
from slidewise.cli.settings_options import expand_settings
from slidewise.cli.tables import PatientTables
from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes import search as library
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.search.hits import Hit, patient_doubts
from slidewise.probes.search.settings import Exclude, Indexing, K

if TYPE_CHECKING:
    from slidewise.probes.search import IndexReport

QUERY = "Query"


@expand_settings
def index(
    store: options.StorePath,
    settings: Indexing,
    encoder: options.StoredEncoder = None,
    as_json: options.Json = False,
) -> None:
    """Build the index that makes searches quick, or bring it up to date, and measure its recall.

    Example: slidewise index store/
    """
    from slidewise.cli.display import Display

    with Display() as display:
        report = library.build_index(store, encoder, settings, display)
    if as_json:
        print(json.dumps(asdict(report) | {"path": str(report.path), "recall": report.recall}, indent=1))
    else:
        _print_index(report)
    _exit_if_any(report.unreadable)


@expand_settings
def search(
    store: options.StorePath,
    table: TableOptions,
    image: Annotated[
        Path | None,
        Option(help="Find tiles like this image, which should show about one tile of tissue.", rich_help_panel=QUERY),
    ] = None,
    slide: Annotated[
        str | None,
        Option(
            help="The slide that the query comes from. Without --at or --image, find whole slides like it.",
            metavar="ID",
            rich_help_panel=QUERY,
        ),
    ] = None,
    at: Annotated[
        tuple[int, int] | None,
        Option(
            help="Find tiles like the one at this point of --slide, in pixels at full resolution (level 0).",
            metavar="X Y",
            rich_help_panel=QUERY,
        ),
    ] = None,
    k: Annotated[int, Option("-k", "--k", help="The number of hits to return.")] = K,
    exclude: Annotated[
        Exclude | None,
        Option(help="Leave out hits from --slide itself, or from every slide of its patient.", rich_help_panel=QUERY),
    ] = None,
    labels: PatientTables = None,
    encoder: options.StoredEncoder = None,
    weights: Annotated[
        str | None,
        Option(metavar="FILE", help="The encoder's weights, if their file has moved since `embed`. For --image."),
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Read every feature instead of using the index.")] = False,
    unchecked: Annotated[
        bool, Option("--no-check-sources", help="Do not check whether the hits' slide files changed after `embed`.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Find the tiles most like an image or a place on a slide, or the slides most like a slide.

    Example: slidewise search store/ --slide case-1 --at 20480 8192 --exclude patient
    """
    from slidewise.cli.display import note, warn

    no_query = image is None and slide is None
    two_queries = image is not None and (at is not None or (slide is not None and not exclude))
    if no_query or two_queries:
        raise SlidewiseError("Give one query: --image FILE, or --slide ID --at X Y, or --slide ID for whole slides.")
    archive = library.Archive(
        store,
        encoder,
        weights=weights,
        exact=exact,
        check_sources=not unchecked,
        labels=labels,
        **table.table_options(),
    )
    if labels or exclude == "patient":
        for line in archive.patient_notes:
            note(line)
    unindexed = archive.unindexed
    if unindexed and not exact:
        note(f"{len(unindexed):,} slide(s) are not indexed, so they are read in full: see `slidewise index`.")

    if image:
        hits = archive.like_image(image, k, exclude, slide)
    else:
        assert slide is not None
        hits = archive.at(slide, *at, k, exclude) if at else archive.similar_slides(slide, k, exclude)
    if as_json:
        print(json.dumps([asdict(hit) for hit in hits], indent=1))
    else:
        _print_hits(hits)

    used = {hit.slide for hit in hits}
    if slide is not None:
        used.add(slide)
    warn(*archive.store.warnings(used), *patient_doubts(hits, exclude))
    out_of_reach = {hit.slide for hit in hits if not hit.source and not hit.path}
    records = map(archive.store.record, out_of_reach)
    out_of_reach -= {record.id for record in records if record and not record.source}  # imported without a slide
    if out_of_reach and not unchecked:
        warn(f"The files of {len(out_of_reach):,} slide(s) among the hits are out of reach, so they were not checked.")
    _exit_if_any(archive.unreadable)


def _print_index(report: "IndexReport") -> None:
    from rich.filesize import decimal

    from slidewise.cli.display import print_table
    from slidewise.engine.core.text import printable

    if report.rebuilt:
        print(f"The index was built again: {report.rebuilt}.")
    if report.resumed:
        changes = "a stopped build, now finished"
    elif report.added or report.removed:
        changes = f"{report.added:,} added, {report.removed:,} removed"
    else:
        changes = "no change"
    print(
        f"{report.kind.capitalize()} index of {report.tiles:,} tiles in {report.slides:,} slide(s) ({changes}), "
        f"{decimal(report.bytes)}, in {report.seconds:.1f} s: {printable(str(report.path))}"
    )
    rows = []
    for each in report.recalls:
        figures = [f"{each.recall:.3f}", f"{each.error:.3f}", str(each.queries), f"{each.milliseconds:.1f}"]
        rows.append([f"{each.among} slides", f"its {each.left_out}", *figures])
    print_table(("a tile from", "leaving out", f"recall@{K}", "std. error", "queries", "ms"), rows)
    if report.unmeasured:
        print(f"That was measured before {report.unmeasured:,} of the tiles changed. --measure measures it again.")


def _print_hits(hits: list[Hit]) -> None:
    from slidewise.cli.display import print_table

    if not hits:
        print("Nothing is left to search.")
        return
    columns = ["slide", "x", "y", "path", "patient"]
    columns = [column for column in columns if any(getattr(hit, column) is not None for hit in hits)]
    if any(hit.row is not None and hit.x is None and hit.path is None for hit in hits):
        columns.insert(1, "row")  # all that tells tiles without coordinates apart
    rows = [[f"{hit.score:.4f}"] + [getattr(hit, column) for column in columns] for hit in hits]
    print_table(["score", *columns], rows)


def _exit_if_any(unreadable: dict[str, str]) -> None:
    from slidewise.cli.display import alarm

    for slide, why in unreadable.items():
        alarm(f"{slide}: left out: {why}")
    if unreadable:
        raise Exit(1)
