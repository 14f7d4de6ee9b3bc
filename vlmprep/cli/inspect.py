"""The `inspect` command, which shows a dataset's overview, one of its rows or an HTML page, or verifies its files."""

import sys
from typing import Annotated, Any

import typer

from vlmprep.cli.terminal import Terminal, print_json, print_lines
from vlmprep.config.loading import read_storage_options
from vlmprep.dataset.manifest import Manifest, read_manifest
from vlmprep.errors import DataError, UsageError
from vlmprep.report.text import counted, one_line
from vlmprep.storage import Location


def _option(*flags: str, metavar: str, help: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


def inspect(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A folder or URL that vlmprep wrote.")],
    row: Annotated[
        int | None, _option("--row", metavar="N", help="Show this row decoded, with supervised text marked. From 0.")
    ] = None,
    split: Annotated[str | None, _option("--split", metavar="NAME", help="The split of --row. Else the first.")] = None,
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
    json: Annotated[bool, typer.Option("--json", help="Print the manifest and advice, or the row, as JSON.")] = False,
) -> None:
    """Show what a dataset holds, and what the model will learn from it.

    \b
    Examples:
      vlmprep inspect out
      vlmprep inspect out --row 0 --split validation
      vlmprep inspect s3://bucket/out --html report.html
    """
    if split is not None and row is None:
        raise UsageError("--split names the split of --row. Add --row N.")
    if html is not None and row is not None:
        raise UsageError("--html picks its own samples. Give either --html or --row.")
    folder = Location(dataset, read_storage_options(config))
    manifest, terminal = read_manifest(folder), Terminal()
    place = terminal.place(dataset)
    faults = _verify(folder, manifest, place) if verify else []
    if row is not None and not faults:
        return _show_row(folder, manifest, split or next(iter(manifest["splits"])), row, model, json)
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


def _show_row(folder: Location, manifest: Manifest, split: str, row: int, model: str | None, json: bool) -> None:
    from vlmprep.report.lookup import samples_at
    from vlmprep.report.samples import load_decoder, view_of
    from vlmprep.report.screen import Screen
    from vlmprep.report.transcript import row_json, row_transcript

    samples = samples_at(folder, manifest, split, row)
    decoder = load_decoder(manifest, model, Terminal().warn, folder)
    views = [view_of(sample, decoder) for sample in samples]
    if json:
        print_json(row_json(views, split, row))
    else:
        print_lines(row_transcript(views, split, row, Screen.of(sys.stdout)))
