"""The recipe: a command's settings, resolved once into what a run does. Nothing below it knows the command."""

from dataclasses import dataclass, field
from typing import cast

from vlmprep.config.commands import ConvertSettings, PackSettings, PrepareSettings, Settings, TokenizeSettings
from vlmprep.config.local_paths import PathShortener, paths_in, short_paths
from vlmprep.config.model import ModelSettings
from vlmprep.config.run import BudgetSettings, LengthSettings, PackingSettings
from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.manifest import Stage, StoredSettings
from vlmprep.model.files import pin_revision
from vlmprep.run.inputs import Input
from vlmprep.run.source_input import SourceInput
from vlmprep.run.steps import Step
from vlmprep.run.steps.accept import Accept
from vlmprep.run.steps.boxes import PlaceBoxes, WriteBoxes
from vlmprep.run.steps.digest import Digest
from vlmprep.run.steps.encode import Encode
from vlmprep.run.steps.exclude import Exclude
from vlmprep.run.steps.fit import Fit
from vlmprep.run.steps.keep import TypeKeptColumns
from vlmprep.run.steps.media import LoadMedia
from vlmprep.run.steps.prompt_length import LimitPrompt
from vlmprep.run.steps.resize import ResizeImages
from vlmprep.run.steps.rl import FindGroundTruth, TypeRlColumns
from vlmprep.run.steps.tool_numbers import NoteChangedNumbers
from vlmprep.run.steps.videos import MakeVideos, RewriteVideos
from vlmprep.run.tokenized_input import TokenizedInput
from vlmprep.storage import redact
from vlmprep.targets import TargetOptions


@dataclass(frozen=True)
class Budget:
    """The size of the training split, if one is given, and what the sources' proportions are shares of."""

    total_tokens: int | None
    proportion_of: str


@dataclass(frozen=True)
class SelectionRules:
    """How rows are chosen for each split."""

    seed: int = 0
    dedup: bool = False
    val_size: float = 0
    budget: Budget | None = None
    most_rows: dict[str, int] = field(default_factory=dict)  # For some splits: keep only so many, the first ones.


@dataclass(frozen=True)
class Exclusion:
    """The benchmarks of `--exclude`, and the steps that load their rows."""

    input: SourceInput
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Packing:
    """The limits of a pack, and the seed of the packs' order."""

    max_length: int
    max_images: int | None
    seed: int
    always: bool = False  # Whether to pack a model that is not packed by default.
    share_prefix: bool = False


@dataclass(frozen=True)
class Evenness:
    """What lets a split be shared evenly among ranks."""

    packs_multiple_of: int = 1
    min_shards: int = 1


@dataclass(frozen=True)
class RowGroupLimits:
    """The most that is written, and so held in memory, at once."""

    bytes: int = 16 * 10**6
    rows: int = 8192


@dataclass(frozen=True)
class Recipe:
    """All that decides a dataset: what is read, what is done to each row, which rows are kept, and their form."""

    command: str
    settings: dict[str, object]  # As a config file would give them. A change to one asks for --overwrite.
    input: Input
    steps: tuple[Step, ...]
    selection: SelectionRules
    target: TargetOptions
    model: ModelSettings | None = None  # Set where the steps need the model loaded.
    packing: Packing | None = None
    keeps_tokens: bool = True  # If not, the model only measures prompts.
    exclusion: Exclusion | None = None
    evenness: Evenness = Evenness()
    row_groups: RowGroupLimits = RowGroupLimits()
    phases: tuple[str, str] = ("Converting", "Writing")  # What the progress lines call the two passes.

    @property
    def stage(self) -> Stage:
        if self.packing:
            return "packed"
        return "tokenized" if self.model and self.keeps_tokens else "chat"

    @property
    def holds_out(self) -> bool:
        """Whether some training rows are to be moved to `validation`."""
        return _holds_out(self.selection.val_size, self.input)

    @property
    def is_mix(self) -> bool:
        """Whether training rows are drawn or repeated, or several datasets are packed together."""
        sources = self.input.settings
        is_weighted = any(source.weight != 1 for source in sources)
        return bool(self.selection.budget or is_weighted or (self.input.model and len(sources) > 1))

    @property
    def stored_settings(self) -> StoredSettings:
        """The manifest's `settings`."""
        return cast(StoredSettings, self.settings | self.input.inherited_settings)

    def shortener(self) -> PathShortener:
        """Return the function that takes this machine's absolute paths out of a message that the dataset will hold."""
        return PathShortener([*paths_in(self.stored_settings), *map(redact, self.input.roots)])


def make_recipe(settings: Settings) -> Recipe:
    """Resolve a command's settings. This lists the input's files, and reads no row."""
    if isinstance(settings, PackSettings):
        return _pack_recipe(settings)
    assert isinstance(settings, ConvertSettings | TokenizeSettings | PrepareSettings)
    tokenizes = isinstance(settings, ModelSettings)
    input = SourceInput.find(_sources(settings), settings.storage_options, settings.seed)
    exclusion = None
    if settings.exclude:
        benchmarks = SourceInput.find(settings.exclude, settings.storage_options, settings.seed)
        input = input.depending_on(benchmarks)
        exclusion = Exclusion(benchmarks, (MakeVideos(), LoadMedia(link=False), PlaceBoxes()))
    stored = settings.stored()
    if settings.model:  # The steps get a commit in place of a branch or tag, so that every worker loads the same.
        settings = settings.model_copy(update={"model": pin_revision(settings.model)})
    return Recipe(
        settings.command,
        stored,
        input,
        _steps(settings, input),
        SelectionRules(settings.seed, settings.dedup != "off", settings.val_size, _budget(settings, input)),
        _target(settings),
        settings.measuring_model() if isinstance(settings, ConvertSettings) else _model(settings),
        _packing(settings) if isinstance(settings, PrepareSettings) and settings.pack != "never" else None,
        keeps_tokens=tokenizes,
        exclusion=exclusion,
        evenness=_evenness(settings),
        phases=("Tokenizing" if tokenizes else "Converting", "Writing"),
    )


def _sources(settings: ConvertSettings | TokenizeSettings | PrepareSettings) -> list[SourceSettings]:
    """Return the sources, with a `ground_truth` if and only if they are read as RL rows.

    One that was given by an absolute path is named by the end of it.
    """
    names = {path: name for path, name in short_paths(own.label for own in settings.sources).items() if name != path}
    is_rl = settings.target == "verl-rl"
    return [
        source.model_copy(
            update={
                "name": source.name or names.get(source.label),
                "ground_truth": (source.ground_truth or "auto") if is_rl else None,
            }
        )
        for source in settings.sources
    ]


def _steps(settings: ConvertSettings | TokenizeSettings | PrepareSettings, input: Input) -> tuple[Step, ...]:
    """Return the steps of the first pass, in order. Rows are compared before their media are rewritten."""
    holds_out = _holds_out(settings.val_size, input)
    has_digests = settings.dedup != "off" or holds_out
    steps = [*_keep(input), MakeVideos(), LoadMedia(settings.media == "link", for_digests=has_digests), PlaceBoxes()]
    if settings.exclude:
        steps.append(Exclude())
    if has_digests:
        steps.append(Digest(settings.dedup, for_validation=holds_out))
    steps += _converting_steps(settings) if isinstance(settings, ConvertSettings) else _tokenizing_steps(settings)
    return tuple(steps)


def _tokenizing_steps(settings: TokenizeSettings | PrepareSettings) -> list[Step]:
    """Those before `Encode` work on chats, and those after on samples. To shrink a row, `encoding` is tried on it."""
    model, shrink_to = _model(settings), settings.max_length if settings.too_long == "shrink" else None
    encoding = WriteBoxes(settings.box_style, model), Encode(model, _fit(settings))
    steps = [RewriteVideos(model), ResizeImages(model, shrink_to, encoding), *encoding]
    return [*steps, _fit(settings), Accept()]


def _converting_steps(settings: ConvertSettings) -> list[Step]:
    model = settings.measuring_model()
    keeps_boxes = not (settings.box_style or settings.max_prompt_length)  # A prompt is measured with their text.
    steps = [RewriteVideos(model), ResizeImages(model), WriteBoxes(settings.box_style, model, keeps_boxes)]
    if settings.max_prompt_length and model:
        steps.append(LimitPrompt(model, settings.max_prompt_length))
    if settings.target == "verl-rl":
        return [*steps, FindGroundTruth(settings.data_source), Accept(), TypeRlColumns()]
    if settings.target == "jsonl":
        return [*steps, Accept(), NoteChangedNumbers()]
    return [*steps, Accept()]


def _target(settings: ConvertSettings | TokenizeSettings | PrepareSettings) -> TargetOptions:
    if not isinstance(settings, ConvertSettings):
        return TargetOptions(settings.target, settings.shard_size, settings.max_length)
    return TargetOptions(
        settings.target,
        settings.shard_size,
        link_media=settings.media == "link",
        data_source=settings.data_source,
        ability=settings.ability,
        instruction=settings.instruction,
    )


def _pack_recipe(settings: PackSettings) -> Recipe:
    input = TokenizedInput.find(settings)
    return Recipe(
        settings.command,
        settings.stored(),
        input,
        (*_keep(input), _fit(settings), Accept()),
        SelectionRules(settings.seed, budget=_budget(settings, input)),
        TargetOptions("parquet", settings.shard_size, settings.max_length),
        packing=_packing(settings),
        evenness=_evenness(settings),
        phases=("Reading", "Writing"),
    )


def _model(settings: ModelSettings) -> ModelSettings:
    """Return the model's settings alone. They go to workers with every task, so the list of sources must not."""
    return ModelSettings(**{name: getattr(settings, name) for name in ModelSettings.model_fields})


def _holds_out(val_size: float, input: Input) -> bool:
    return bool(val_size or any(source.val_size for source in input.settings))


def _budget(settings: Settings, input: Input) -> Budget | None:
    if isinstance(settings, BudgetSettings) and (settings.total_tokens or any(x.proportion for x in input.settings)):
        return Budget(settings.total_tokens, settings.proportion_of)
    return None


def _evenness(settings: Settings) -> Evenness:
    return Evenness(settings.packs_multiple_of if isinstance(settings, PackingSettings) else 1, settings.min_shards)


def _keep(input: Input) -> list[Step]:
    return [TypeKeptColumns(tuple(input.kept))] if input.kept else []


def _fit(settings: LengthSettings) -> Fit:
    max_images = settings.max_images_per_pack if isinstance(settings, PackingSettings) else None
    return Fit(settings.max_length, settings.too_long == "truncate", max_images, settings.too_long == "shrink")


def _packing(settings: PrepareSettings | PackSettings) -> Packing:
    limits = settings.max_length, settings.max_images_per_pack
    return Packing(*limits, settings.seed, settings.pack == "always", settings.share_prefix)
