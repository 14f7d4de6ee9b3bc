"""The `inspect` command, which shows a dataset's overview, some samples or an HTML page, or verifies its files."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmprep.cli.terminal import Terminal, print_json, print_lines
from vlmprep.config.loading import read_storage_options
from vlmprep.dataset.manifest import Manifest, read_manifest
from vlmprep.errors import DataError, UsageError
from vlmprep.report.text import counted, one_line
from vlmprep.storage import Location

if TYPE_CHECKING:
    from vlmprep.report.inspection import SearchResult, ShownPack


def _option(*flags: str, metavar: str, help: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


def inspect(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A folder or URL that vlmprep wrote.")],
    row: Annotated[
        int | None, _option("--row", metavar="N", help="Show this row decoded, with supervised text marked. From 0.")
    ] = None,
    id: Annotated[
        str | None, _option("--id", metavar="ID", help="Show the samples with this id, or why that row was left out.")
    ] = None,
    grep: Annotated[
        str | None, _option("--grep", metavar="TEXT", help="Show the samples that hold this text. It is no pattern.")
    ] = None,
    ignore_case: Annotated[bool, typer.Option("-i", "--ignore-case", help="Let --grep ignore letter case.")] = False,
    limit: Annotated[
        int | None, _option("--limit", metavar="N", help="The most matches of --id or --grep to show. [default: 10]")
    ] = None,
    split: Annotated[
        str | None,
        _option("--split", metavar="NAME", help="Where to look. Else the first for --row, and all to search."),
    ] = None,
    html: Annotated[
        str | None, _option("--html", metavar="FILE", help="Write a page with plots, samples and their pictures.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Picks the samples of --html.")] = 0,
    verify: Annotated[bool, typer.Option("--verify", help="Read every file, and check it for damage.")] = False,
    model: Annotated[
        str | None, _option("-m", "--model", metavar="MODEL", help="Decode with this copy of the dataset's model.")
    ] = None,
    config: Annotated[
        str | None, _option("-c", "--config", metavar="FILE", help="YAML with the store's storage_options.")
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print the manifest and advice, or the samples, as JSON.")
    ] = False,
) -> None:
    """Show what a dataset holds, and what the model will learn from it.

    \b
    Examples:
      vlmprep inspect out
      vlmprep inspect out --row 0 --split validation
      vlmprep inspect out --grep 'right triangle'
      vlmprep inspect s3://bucket/out --html report.html
    """
    query = None
    if ignore_case or any(flag is not None for flag in (row, id, grep, limit, split)):
        from vlmprep.report.inspection import find_samples, make_query, show_row  # The overview needs no Arrow.

        query = make_query(row, id, grep, ignore_case, limit, split)
    if html is not None and (query or row is not None):
        raise UsageError("--html picks its own samples. Give either --html, or --row, --id or --grep.")
    folder = Location(dataset, read_storage_options(config))
    manifest, terminal = read_manifest(folder), Terminal()
    place = terminal.place(dataset)
    faults = _verify(folder, manifest, place) if verify else []
    if row is not None and not faults:
        return _print_row(show_row(folder, manifest, split, row, model, terminal), json)
    if query and not faults:
        return _print_search(find_samples(folder, manifest, query, split, limit, model, terminal), id, json)
    if html is not None and not faults:
        from vlmprep.report.page import render_page

        file = Location(html, folder.options)
        if not file.url.lower().endswith((".html", ".htm")):
            raise UsageError(f"--html takes the file to write, such as report.html, not {terminal.place(html)!r}.")
        file.write(render_page(folder, manifest, place=place, model=model, seed=seed, warn=terminal.warn).encode())
        terminal.say(f"Wrote {terminal.place(html)}")
    if json:
        from vlmprep.report.advice import advise

        print_json({**manifest, "advice": advise(manifest)} | ({"faults": faults} if verify else {}))
    elif html is None and not verify:
        from vlmprep.report.overview import overview
        from vlmprep.report.screen import Screen

        print_lines(overview(manifest, place, Screen.of(sys.stdout)))
    if faults:
        lines = [
            f"{place} has {counted(len(faults), 'fault')}. Copy it again, or rebuild it with --overwrite.",
            *map(one_line, faults),
        ]
        raise DataError("\n  ".join(lines))


def _verify(folder: Location, manifest: Manifest, place: str) -> list[str]:
    """Check every file, showing progress, and return the faults found."""
    from vlmprep.dataset.verify import verify
    from vlmprep.report.measures import total_bytes

    terminal = Terminal()
    with terminal.phase("Verifying", total_bytes(manifest), "bytes") as advance:
        faults = verify(folder, advance)
    if not faults:
        terminal.say(f"{place} is whole: every file is as the manifest lists it.")
    return faults


def _print_row(shown: "ShownPack", json: bool) -> None:
    from vlmprep.report.screen import Screen
    from vlmprep.report.transcript import row_transcript

    if json:
        print_json(shown.as_json())
    else:
        print_lines(row_transcript(shown.shortened, shown.split, shown.row, Screen.of(sys.stdout)))


def _print_search(found: "SearchResult", id: str | None, json: bool) -> None:
    from vlmprep.report.screen import Screen
    from vlmprep.report.transcript import search_transcript

    if json:
        print_json(found.as_json())
    elif lines := search_transcript(found, Screen.of(sys.stdout)):
        print_lines(lines)
    if found.has_more:
        Terminal().say("There are more matches. Raise --limit to see them.")
    elif not (found.matches or found.rejected):
        unlisted = " Rows that --map, --where, --limit, a weight or a budget left out are not listed anywhere."
        Terminal().say("No sample matches." + ("" if id is None else unlisted))
