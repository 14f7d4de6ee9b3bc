"""Turns a stored sample of any stage or target into a `View`, which the terminal, the page and `--json` all show."""

import json
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import Any, Literal, NamedTuple, cast

from msgspec import UNSET, Struct, UnsetType, convert, field

from vlmprep.dataset.manifest import Figures, Manifest
from vlmprep.dataset.processor import local_processor
from vlmprep.dataset.rows import StoredRow, sequences
from vlmprep.errors import UsageError, VlmprepError
from vlmprep.grounding.styles import BoxStyle, SeenSize, chosen_style
from vlmprep.records import MASKED, MEDIA_KINDS, Media, MediaKind, ModelInfo
from vlmprep.report.text import byte_size, counted
from vlmprep.storage import Location, redact

_FragmentKind = Literal["text", "control", "media", "shared"]
_PREFIX_ENDING = 40  # How many of its last characters are shown of a shared prefix.
_NOT_CONTENT = {"id", "source", *(f"{kind}s" for kind in MEDIA_KINDS)}


class Fragment(Struct):
    """Some text, one of the tokenizer's control tokens, or our own words in the place of media or a prefix."""

    text: str
    kind: _FragmentKind = "text"
    supervised: bool = False


class Passage(Struct):
    """A sequence of tokens, a turn of a chat, or a column. A sample's only sequence has no title."""

    title: str
    fragments: list[Fragment] = field(name="pieces")


class View(Struct):
    """A sample as it is shown. Its token counts are 0 before tokenizing, and cover both sides of a pair."""

    id: str
    source: str
    passages: list[Passage] = field(name="blocks")
    media: list[tuple[MediaKind, Media]]
    tokens: int = 0
    supervised_tokens: int = 0
    prefix_length: int | UnsetType = UNSET  # In a shared pack: how many of its tokens are the sample before's.


class _Stretch(NamedTuple):
    """Adjacent tokens of one kind, which are either all supervised or all masked."""

    kind: _FragmentKind
    supervised: bool
    tokens: list[int]


class Decoder:
    """Turns ids and labels back into text, or with no tokenizer writes out the ids themselves."""

    # How the boxes in the text are to be read, where that is known.
    box_style: BoxStyle | None = None
    seen_size: SeenSize | None = None

    def __init__(self, media_ids: list[int], tokenizer: Any = None, caveat: str | None = None) -> None:
        self.caveat = caveat  # Why the text is missing or may be wrong.
        self.media_ids = set(media_ids)
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder if tokenizer is not None else {}
        # Some vocabularies also add words and white space, which are not control tokens.
        self._control = {
            number: token.content for number, token in added.items() if token.special or token.content.startswith("<")
        }

    def text(self, ids: list[int]) -> str:
        """Return the text of a sample's tokens, without those that stand for its media."""
        return self._text([token for token in ids if token not in self.media_ids], is_first=True)

    def fragments(self, ids: list[int], labels: list[int], is_whole: bool = True) -> list[Fragment]:
        fragments = []
        for at, (kind, supervised, tokens) in enumerate(self._stretches(ids, labels)):
            if kind == "media":
                fragments.append(Fragment(self._describe_media(tokens), kind))
            elif kind == "control":
                fragments += [Fragment(self._control[token], kind, supervised) for token in tokens]
            else:
                fragments.append(Fragment(self._text(tokens, is_first=is_whole and at == 0), kind, supervised))
        return fragments

    def _stretches(self, ids: list[int], labels: list[int]) -> list[_Stretch]:
        """Group the tokens. Masked control tokens and white space between an image's tiles join the image."""
        stretches: list[_Stretch] = []
        open_media = None  # The position of the media stretch that a further tile could still join.
        for (kind, supervised), pairs in groupby(zip(ids, labels, strict=True), lambda pair: self._classify(*pair)):
            tokens = [token for token, _ in pairs]
            stretches.append(_Stretch(kind, supervised, tokens))
            if kind == "media" and open_media is not None and stretches[open_media].tokens[0] == tokens[0]:
                while len(stretches) > open_media + 1:
                    stretches[open_media].tokens.extend(stretches.pop(open_media + 1).tokens)
            elif kind == "media":
                open_media = len(stretches) - 1
            elif supervised or (kind == "text" and self._text(tokens).strip()):
                open_media = None
        return stretches

    def _classify(self, token: int, label: int) -> tuple[_FragmentKind, bool]:
        if token in self.media_ids and label == MASKED:  # A supervised media token is a fault, which must show.
            return "media", False
        return "control" if token in self._control else "text", label != MASKED

    def _describe_media(self, tokens: list[int]) -> str:
        media = [token for token in tokens if token in self.media_ids]
        names = " ".join(self._control.get(token, f"id {token}") for token in dict.fromkeys(media))
        others = len(tokens) - len(media)
        return f"{names} x {len(media):,}" + (f", and {counted(others, 'token')} between them" if others else "")

    def _text(self, tokens: list[int], is_first: bool = False) -> str:
        if self._tokenizer is None:
            return "".join(f"{token} " for token in tokens)
        # SentencePiece drops the space that a text starts with, so decode behind a token, and cut that off.
        lead = [] if is_first else list(self._control)[:1]
        return self._decode(lead + tokens)[len(self._decode(lead)) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def load_decoder(
    figures: Figures,
    model: str | None,
    warn: Callable[[str], None],
    folder: Location | None = None,
    needs_text: bool = False,
) -> Decoder:
    """Return the decoder of the dataset's model, or that of `model`, which then has to load. Chats need no model.

    `folder` is the dataset's, which may hold the processor. A dry run has none.
    Where the model is out of reach, token ids stand in for text, unless the caller `needs_text`.
    """
    style_name = figures["settings"].get("box_style")
    if not figures["model"]["name"]:
        decoder = Decoder([])
        decoder.box_style = chosen_style(style_name, None)
        return decoder
    from vlmprep.model.loading import load_model, load_recorded_model

    info = convert(figures["model"], ModelInfo)
    loaded = tokenizer = caveat = None
    try:
        arguments = figures["settings"]["processor_arg"]
        with local_processor(folder, cast(Manifest, figures)) if folder and not model else nullcontext(model) as name:
            loaded = load_model(name, arguments) if name else load_recorded_model(info, arguments)
        if info.added_tokens:
            loaded.add_tokens(info.added_tokens)
    except VlmprepError as error:
        if model:
            raise
        if needs_text:
            raise UsageError(f"{error} Searching tokens for text needs the model: name a copy with -m MODEL.") from None
        caveat = f"The model is out of reach, so token ids stand in for text; name a copy with -m MODEL. {error}"
    else:
        tokenizer = loaded.tokenizer
        if loaded.info.fingerprint != info.fingerprint:
            caveat = (
                f"The tokenizer, template or processor of {loaded.info.name} is not the one that this dataset was "
                "made with, so the text shown may be wrong. Name the right one with -m MODEL."
            )
    if caveat:
        warn(caveat)
    decoder = Decoder(info.media_token_ids, tokenizer, caveat)
    if loaded:
        decoder.box_style, decoder.seen_size = chosen_style(style_name, loaded.family), loaded.seen_size
    return decoder


def view_of(sample: StoredRow, decoder: Decoder) -> View:
    """Return the view of a row that is not a pack: its decoded tokens, or where it has none, its columns."""
    view = View(str(sample.get("id") or ""), sample.get("source") or "", [], list(_media(sample)))
    for side, (ids, labels) in sequences(sample).items():
        title = {True: "desirable", False: "undesirable", None: side}[sample.get("label", sample.get("kto_tags"))]
        view.passages.append(Passage(title, decoder.fragments(ids, labels)))
        view.tokens += len(ids)
        view.supervised_tokens += len(labels) - labels.count(MASKED)
    if "prefix_length" in sample and "input_ids" in sample and "length" not in sample:  # And not a kept column.
        view.prefix_length = sample["prefix_length"]
    if not view.passages:
        for name, value in sample.items():
            if name not in _NOT_CONTENT and value not in (None, []):
                view.passages += _column(name, value)
    return view


def tail_view(sample: StoredRow, decoder: Decoder) -> View:
    """Return the view of a shared pack's sample, with a few words in the place of its prefix."""
    view, length = view_of(sample, decoder), sample["prefix_length"]
    ending = decoder.text(sample["input_ids"][:length])[-_PREFIX_ENDING:]
    prefix = Fragment(f"the first {counted(length, 'token')} of the sample before, up to: {ending}", "shared")
    tail = decoder.fragments(sample["input_ids"][length:], sample["labels"][length:], is_whole=False)
    view.passages = [Passage("", [prefix, *tail])]
    return view


def media_name(item: Media) -> str:
    if item.data is None:
        return f"linked at {redact(item.path or '')}"
    return f"{item.path} ({byte_size(len(item.data))})" if item.path else f"({byte_size(len(item.data))})"


def _media(sample: StoredRow) -> Iterator[tuple[MediaKind, Media]]:
    for kind in MEDIA_KINDS:
        for item in sample.get(f"{kind}s") or []:
            if isinstance(item, dict):
                yield kind, Media(item.get("bytes"), item.get("path") or item.get(kind))
            else:
                yield kind, Media(path=item)


def _column(name: str, value: Any) -> list[Passage]:
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        side = "" if name in ("messages", "prompt", "conversations") else f"{name}: "
        return [passage for turn in value for passage in _turn(side + turn["role"], turn)]
    return [Passage(name, [_as_text(value)])]


def _turn(title: str, turn: dict[str, Any]) -> Iterator[Passage]:
    title += f" {turn['name']}" if turn.get("name") else ""
    title += " (weight 0)" if turn.get("weight") == 0 or turn.get("loss") is False else ""
    if turn.get("reasoning_content"):
        yield Passage(f"{title}, reasoning", [_as_text(turn["reasoning_content"])])
    content = turn.get("content") or []
    if content or not turn.get("tool_calls"):
        yield Passage(title, [_part(part) for part in content] if isinstance(content, list) else [_as_text(content)])
    for call in turn.get("tool_calls") or []:
        call = call.get("function", call) if isinstance(call, dict) else {"name": "", "arguments": call}
        yield Passage(f"{title}, calling {call['name']}", [_as_text(call["arguments"])])


def _part(part: Any) -> Fragment:
    kind = part.get("type") if isinstance(part, dict) else None
    return Fragment(kind, "media") if kind in MEDIA_KINDS else _as_text(part["text"] if kind == "text" else part)


def _as_text(value: Any) -> Fragment:
    return Fragment(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr))
