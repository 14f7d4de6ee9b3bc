"""Answers what `inspect` is asked about samples: those of one row, or those with an id or a text."""

from itertools import islice
from typing import Any, NamedTuple

import msgspec

from vlmprep.dataset.manifest import Manifest, target_of
from vlmprep.engine.progress import Reporter
from vlmprep.errors import UsageError
from vlmprep.records import Rejection
from vlmprep.report.lookup import chosen_splits, samples_at
from vlmprep.report.samples import View, load_decoder, tail_view, view_of
from vlmprep.report.search import Match, Query, rejections_of, search
from vlmprep.storage import Location

_DEFAULT_LIMIT = 10


class ShownPack(NamedTuple):
    """The samples of one row, which are several if it is a pack."""

    split: str
    row: int
    views: list[View]
    shortened: list[View]  # The same, but that a prefix which is shared with the sample before is not repeated.

    def as_json(self) -> dict[str, Any]:
        return {"split": self.split, "row": self.row, "samples": list(map(_view_json, self.views))}


class SearchResult(NamedTuple):
    """The first samples that match a query, and the rows with its id that were left out."""

    matches: list[tuple[Match, View]]
    rejected: list[Rejection]
    has_more: bool

    def as_json(self) -> dict[str, Any]:
        matches = [
            {"split": match.split, "row": match.row, "sample": match.position, "excerpt": match.excerpt}
            | _view_json(view)
            for match, view in self.matches
        ]
        return {"matches": matches, "rejected": msgspec.to_builtins(self.rejected), "more": self.has_more}


def make_query(
    row: int | None, id: str | None, grep: str | None, ignore_case: bool, limit: int | None, split: str | None
) -> Query | None:
    """Return the search that these flags ask for, if any. Flags that do not go together are an error."""
    searches = id is not None or grep is not None
    if searches and row is not None:
        raise UsageError("--row shows one row, and --id and --grep search all of them. Give only one or the other.")
    if split is not None and row is None and not searches:
        raise UsageError("--split names the split of --row, --id or --grep. Add one of them.")
    if ignore_case and grep is None:
        raise UsageError("--ignore-case is for --grep. Add --grep TEXT.")
    if limit is not None and not (searches and limit > 0):
        raise UsageError("--limit is the most matches of --id or --grep to show. Give one of them, and 1 or more.")
    if grep == "":
        raise UsageError("--grep is empty. Give the text to look for.")
    return Query(id, grep, ignore_case) if searches else None


def show_row(
    folder: Location, manifest: Manifest, split: str | None, row: int, model: str | None, reporter: Reporter
) -> ShownPack:
    split = chosen_splits(folder, manifest, split)[0]
    samples = samples_at(folder, manifest, split, row)
    decoder = load_decoder(manifest, model, reporter.warn, folder)
    views = [view_of(sample, decoder) for sample in samples]
    pairs = zip(samples, views, strict=True)
    return ShownPack(
        split, row, views, [tail_view(own, decoder) if view.prefix_length else view for own, view in pairs]
    )


def find_samples(
    folder: Location,
    manifest: Manifest,
    query: Query,
    split: str | None,
    limit: int | None,
    model: str | None,
    reporter: Reporter,
) -> SearchResult:
    """Search the split, or all of them. To look for an id, the model is loaded only once there is a match to show."""
    splits, limit = chosen_splits(folder, manifest, split), limit or _DEFAULT_LIMIT
    rejected = [] if query.id is None else list(islice(rejections_of(folder, manifest, query.id), limit + 1))
    if query.id is not None and target_of(manifest) == "llamafactory":
        cause = "--target llamafactory stores no ids, so --id finds only rows that were left out. Use --grep TEXT."
        if not rejected:
            raise UsageError(f"{cause} No row with the id {query.id!r} was left out.")
        reporter.warn(cause)
        splits = []
    decoder = load_decoder(manifest, model, reporter.warn, folder, needs_text=True) if query.text else None
    with reporter.phase("Searching", sum(manifest["splits"][name]["rows"] for name in splits), "stored rows") as step:
        matches, has_more = search(folder, manifest, splits, query, decoder, limit, step)
    shown = []
    if matches:
        decoder = decoder or load_decoder(manifest, model, reporter.warn, folder)
        shown = [(match, view_of(match.sample, decoder)) for match in matches]
    return SearchResult(shown, rejected[:limit], has_more or len(rejected) > limit)


def _view_json(view: View) -> dict[str, Any]:
    """Return a view as plain values. It names each media item, and leaves out its bytes."""
    media = [{"kind": kind, "path": item.path} for kind, item in view.media]
    return dict(msgspec.to_builtins(view, builtin_types=[bytes]), media=media)
