"""`prepare-geometry3k`: a run that ends in two bare parquet files, at the paths that verl's scripts expect."""

import uuid
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import msgspec

from vlmprep.config.commands import GEOMETRY3K_HUB_ID, Geometry3kSettings
from vlmprep.config.run import RunSettings
from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.copy import copy_files
from vlmprep.dataset.manifest import REJECTED
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.records import Reason, Rejection
from vlmprep.run.freshness import recipe_key
from vlmprep.run.recipe import Recipe, RowGroupLimits, SelectionRules
from vlmprep.run.source_input import SourceInput
from vlmprep.run.steps import Context, Row, Step, accept, media
from vlmprep.run.workers import open_executor
from vlmprep.storage import Location, redact
from vlmprep.storage.stamps import StampLog, files_are_unchanged, stamp_files
from vlmprep.targets import TargetOptions

if TYPE_CHECKING:
    from vlmprep.run.build import Build

_FILES = {"train": "train.parquet", "test": "test.parquet"}
_SIZE_FLAGS = {"train": "--train_data_size", "test": "--val_data_size"}
_INPUTS = ".vlmprep-geometry3k"  # What the files were made from. Names that start so mark the folder as ours.
_SPARE_ROWS = 64  # Read beyond those asked for, to take the place of broken problems.
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class FitToMode(Step):
    """Rejects a row that is not a geometry problem, and takes the diagram out unless the mode is visual."""

    visual: bool

    def apply(self, row: Row, context: Context) -> None:
        chat = row.chat
        if chat.kind != "chat" or chat.messages[-1].role != "assistant" or chat.audios or chat.videos:
            raise RowError(Reason.BAD_CONVERSATION, "it is not a problem with a diagram and an answer; check --source")
        if self.visual and not chat.images:
            raise RowError(Reason.MISSING_MEDIA, "the problem has no diagram; check --source, or use --mode text")
        if not self.visual:
            chat.images = []
            for message in chat.messages:
                message.content = [part for part in message.content if part.type == "text"]


def write_geometry3k(settings: Geometry3kSettings, run: RunSettings, reporter: Reporter) -> tuple[Location, bool]:
    """Write `MODE/train.parquet` and `test.parquet` in `run.out`. Return the folder, and if it was up to date."""
    folder = Location(run.out, run.storage_options) / settings.mode
    _check_ours(folder)
    recipe = _recipe(settings, run, max(settings.train_data_size, settings.val_data_size) + _SPARE_ROWS)
    up_to_date = files_are_unchanged(folder / _INPUTS, recipe_key(recipe), recipe.input.watched)
    if up_to_date:
        reporter.say(f"{folder} is up to date.")
    else:
        _replace_files(settings, run, recipe, folder, reporter)
        _explain(settings, folder, reporter)
    if run.hdfs_dir:
        copy_files(folder, list(_FILES.values()), Location(run.hdfs_dir, run.storage_options) / settings.mode, reporter)
    return folder, up_to_date


def describe_files(folder: Location) -> dict[str, object]:
    """Return each split's file, rows and bytes."""
    import pyarrow.parquet as pq

    splits: dict[str, object] = {}
    for split, name in _FILES.items():
        with (file := folder / name).open() as data:
            splits[split] = {"path": str(file), "rows": pq.read_metadata(data).num_rows, "bytes": file.size()}
    return splits


def _recipe(settings: Geometry3kSettings, run: RunSettings, limit: int | None) -> Recipe:
    """Return the recipe that reads up to `limit` rows of each split, and keeps the first good ones.

    A bad problem gives way to the next, as verl-agent takes the number of rows for a batch size.
    """
    input = SourceInput.find([SourceSettings(path=settings.source, limit=limit)], run.storage_options, seed=0)
    [source] = input.sources
    source.files = [file for file in source.files if file.split in _FILES]
    if missing := sorted(_FILES.keys() - {file.split for file in source.files}):
        raise DataError(
            f"{source.name} has no {' or '.join(missing)} split. Give --source Geometry3K's Hub id, or a folder "
            "that holds data/{train,test}-*.parquet or {train,test}/NUMBER/data.json."
        )
    target = TargetOptions(
        settings.target,
        shard_size=_NO_LIMIT,
        data_source=settings.mode if settings.target == "verl-agent" else GEOMETRY3K_HUB_ID,
        ability="math",
        instruction=settings.instruction,
        row_ids=False,
    )
    return Recipe(
        "prepare-geometry3k",
        asdict(settings),
        input,
        (FitToMode(settings.mode == "visual"), media.LoadMedia(link=False), accept.Accept()),
        SelectionRules(most_rows={"train": settings.train_data_size, "test": settings.val_data_size}),
        target,
        row_groups=RowGroupLimits(bytes=_NO_LIMIT, rows=256),
    )


def _check_ours(folder: Location) -> None:
    if folder.is_local and folder.kind() == "file":
        raise UsageError(f"{folder} is a file. Give --local_dir another folder.")
    names = folder.names()
    if names and not any(name.startswith(_INPUTS) for name in names):
        raise UsageError(
            f"{folder} holds files that this command did not write, so it is left alone. "
            "Move them away, or give --local_dir another folder."
        )


def _replace_files(
    settings: Geometry3kSettings, run: RunSettings, recipe: Recipe, folder: Location, reporter: Reporter
) -> None:
    """Build both files. The old ones stay until both new ones are whole."""
    from vlmprep.run.build import build  # NumPy and Arrow are only now worth their import.

    work = folder / f"{_INPUTS}-{uuid.uuid4().hex[:8]}"
    try:
        with closing(open_executor(run, [folder.url, *recipe.input.roots])) as executor:
            built = build(recipe, work / "spills", work / "staged", executor, reporter)
            if _ran_out_of_spares(built):
                # These tasks differ from the first ones, whose spills must not be taken for theirs.
                built = build(_recipe(settings, run, None), work / "all-spills", work / "staged", executor, reporter)
        _warn_of_missing_rows(built, reporter)
        (folder / _INPUTS).write(b"")
        for shard in built.shards:
            (built.job.staged / shard.files[0]["path"]).move_to(folder / _FILES[shard.split])
        written = StampLog(stamp_files([(folder / name).url for name in _FILES.values()], folder.options))
        (folder / _INPUTS).write(b"".join([*built.input_logs(recipe_key(recipe)), written.finish()]))
    finally:
        work.remove()
    for shard in built.shards:
        reporter.say(f"Wrote {shard.files[0]['rows']:,} rows to {folder / _FILES[shard.split]}")


def _ran_out_of_spares(built: "Build") -> bool:
    """Tell whether a split has fewer good rows than were asked for, although the limit left some of its rows unread."""
    return any(
        len(built.selection.splits.get(split, ())) < wanted
        and sum(task.rows for task in built.tasks if task.split == split) == built.tasks[0].settings.limit
        for split, wanted in built.recipe.selection.most_rows.items()
    )


def _warn_of_missing_rows(built: "Build", reporter: Reporter) -> None:
    """Name each problem that was left out, and each split that is short. An empty split ends the run."""
    assert isinstance(built.recipe.input, SourceInput)
    [source] = built.recipe.input.sources
    rejections = msgspec.json.Decoder(Rejection).decode_lines((built.job.staged / REJECTED).read())
    members = {file.split: file.members for file in source.files}
    for rejection, number in zip(rejections, built.index.splits[built.selection.left_out()], strict=True):
        own = members[built.index.split_names[number]]
        place = redact(own[rejection.row]) if own else f"{rejection.source} row {rejection.row}"
        reporter.warn(f"left out {place}, {rejection.reason}: {rejection.message}")
    for split, wanted in built.recipe.selection.most_rows.items():
        if not (rows := len(built.selection.splits.get(split, ()))):
            raise DataError(f"no problem in the {split} split of {source.name} can be used, so nothing was written.")
        if rows < wanted:
            reporter.warn(
                f"{_SIZE_FLAGS[split]} is {wanted:,}, but the {split} split has {rows:,}: taking the whole split."
            )


def _explain(settings: Geometry3kSettings, folder: Location, reporter: Reporter) -> None:
    from vlmprep.targets.verl import verl_command

    if settings.target == "verl-agent":
        reporter.say(
            "The question is left out on purpose: verl-agent's environments supply the task. "
            "To train on the problems themselves, use --target verl-rl."
        )
    elif settings.mode == "text":
        reporter.warn("--mode text leaves out the diagrams, without which most of these problems cannot be solved.")
    train, test = ([str(folder / name)] for name in _FILES.values())
    reporter.say(f"\n{verl_command(settings.target, train, test)}")
