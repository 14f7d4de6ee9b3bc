"""Reads what a row says of a video's time: where a clip starts and ends, and the rate of a list of frames."""

import math
import re
from typing import Any

from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.records import Media, Reason, VideoSpec
from vlmprep.sources.layouts.columns import NAMES, ColumnPath, Columns, column_flag, folded
from vlmprep.sources.layouts.values import RawRow, blank, mostly, shown, structured, unsupported
from vlmprep.sources.names import media_kind

CLIP_FIELDS = ("video_start", "video_end", "clip", "sample_fps")

_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
# pandas prints a duration as `0 days 00:01:30`, and subtitles have a comma before the fraction.
_CLOCK = re.compile(r"(?:0 days )?(?:([0-9]+):(?=[0-5]?[0-9]:))?([0-9]+):([0-5]?[0-9](?:[.,][0-9]+)?)")
_UNITS = re.compile(
    rf"(?:({_NUMBER}) ?h)? ?(?:({_NUMBER}) ?m(?:in)?)? ?(?:({_NUMBER}) ?s(?:ec(?:ond)?s?)?)? ?(?:({_NUMBER}) ?ms)?"
)
_TIME_IN_TEXT = re.compile(r"(?<![\w.:])[0-9]+(?::[0-9]+)*(?:\.[0-9]+)?(?=s?\b)")
_ALIKE = re.compile(
    r"(.*_)?(start|begin|end|stop)(_.*)?|(start|end)(time|frame)|from|to|timestamps?|segment|span|time_range"
)
_DEEPEST_PART = 6  # A part lies in a content list, in a turn, in a conversation, and that may lie in a request.


def seconds(value: Any) -> float | None:
    """Return the seconds of a time such as 90, "90s", "1:30", "00:01:30.5" or "1m30s", or None if it is no time."""
    text = str(value).strip().lower()  # Durations and times of day print as clock times too.
    if clock := _CLOCK.fullmatch(text):
        return _total(clock.groups(), (3600, 60, 1))
    if text and (units := _UNITS.fullmatch(text)):
        return _total(units.groups(), (3600, 60, 1, 0.001))
    return _number(text)


def _total(amounts: tuple[str | None, ...], units: tuple[float, ...]) -> float:
    return sum(float(amount.replace(",", ".")) * unit for amount, unit in zip(amounts, units, strict=True) if amount)


def _number(value: Any) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def pop_clip_keys(item: dict[str, Any], *, may_be_frames: bool) -> dict[str, Any]:
    """Take the clip's fields out of a typed part or a media item.

    Beside a video file, `fps` asks a trainer to sample at that rate. Only beside frames is it their own rate.
    """
    found = {}
    for field in CLIP_FIELDS:
        for key in (*NAMES[field][0].split(), *(["fps"] if field == "sample_fps" and may_be_frames else [])):
            if field not in found and not blank(item.get(key)) and (key != "clip" or _is_pair(item[key])):
                found[field] = item.pop(key)
    return found


def with_clip(video: Media, fields: dict[str, Any]) -> Media:
    """Return the video with the start, end and rate that these fields give. Any that it has already are kept."""
    start, end, fps = fields.get("video_start"), fields.get("video_end"), fields.get("sample_fps")
    if blank(start) and blank(end) and _is_pair(fields.get("clip")):
        start, end = structured(fields["clip"])
    spec = video.spec or VideoSpec()
    if spec.start is None and spec.end is None:
        spec = replace(spec, start=_time(start, "start"), end=_time(end, "end"))
        if spec.end is not None and spec.end <= (spec.start or 0):
            raise RowError(Reason.BAD_MEDIA, f"a clip ends at {spec.end:g} s, and starts at {spec.start or 0:g} s")
    if spec.fps is None and not blank(fps):
        spec = replace(spec, fps=_number(fps))
        if not spec.fps:
            raise RowError(Reason.BAD_MEDIA, f"the frames' rate is {shown(fps)}; give a number of frames a second")
    return video if spec == VideoSpec() else replace(video, spec=spec)


def _time(value: Any, what: str) -> float | None:
    if blank(value):
        return None
    if (time := seconds(value)) is None:
        raise RowError(Reason.BAD_MEDIA, f"a clip's {what} is {shown(value)}; give seconds, or a time such as 00:01:30")
    return time


def _is_pair(cell: Any) -> bool:
    value = structured(cell)
    return isinstance(value, list | tuple) and len(value) == 2


def clip_videos(videos: list[Media], cells: dict[str, Any]) -> None:
    """Apply a row's own columns to its videos. A list has a value for each video, and any other value is for all."""
    each: list[dict[str, Any]] = [{} for _ in videos]
    for field in CLIP_FIELDS:
        if blank(value := structured(cells.get(field))):
            continue
        is_list = isinstance(value, list) and (field != "clip" or any(map(_is_pair, value)))
        if is_list and len(value) != len(videos):
            raise unsupported(
                f"the row has {len(videos)} video(s) and {len(value)} values of {field}; "
                "to make a row of each clip, use --map"
            )
        for at, fields in enumerate(each):
            fields[field] = value[at] if is_list else value
    videos[:] = map(with_clip, videos, each)


def take_clip_columns(columns: Columns) -> None:
    """Choose the columns of a clip's start and end and of the frames' rate."""
    is_asked = any(map(columns.given, CLIP_FIELDS))
    has_videos = is_asked or columns.chosen["videos"] or any(_has_video(row, _DEEPEST_PART) for row in columns.rows)
    if not columns.take("sample_fps", None if has_videos else []):
        _warn_of_unread_rate(columns)
    is_named = columns.given("video_start") or columns.given("video_end")
    if not is_named and columns.named.keys() & {"video_start", "video_end"}:  # Either flag, left empty, ends clipping.
        return
    if not has_videos:  # Videos, and these columns with them, may still come after the sample.
        columns.chosen |= {"video_start": [], "video_end": [], "clip": []}
        return
    start, end = (_find_time(field, columns) for field in ("video_start", "video_end"))
    if not is_named:
        if pair := columns.find("clip", fits=_is_pair):
            columns.take("clip", pair)
            return
        is_sure = any(folded(path[0]).startswith("video_") for path in (*start, *end))
        if not is_sure and not _are_bounds(start, end, columns):
            _warn_of_unread_times(columns)
            start = end = []
        columns.take("clip", [])
    columns.take("video_start", start)
    columns.take("video_end", end)


def _has_video(value: Any, depth: int) -> bool:
    value = structured(value)
    if isinstance(value, dict):
        if any(not blank(value.get(key)) for key in ("video", "videos", "video_url")) or value.get("type") == "video":
            return True
        value = list(value.values())
    return depth > 0 and isinstance(value, list) and any(_has_video(item, depth - 1) for item in value)


def _find_time(field: str, columns: Columns) -> list[ColumnPath]:
    """Return the column that the user named, or else the first with a usual name that holds times."""
    for name in NAMES[field][0].split():
        if found := columns.find(field, [name], None if name == field else lambda cell: seconds(cell) is not None):
            return found
    return []


def _are_bounds(start: list[ColumnPath], end: list[ColumnPath], columns: Columns) -> bool:
    """Tell whether two columns bound a clip. Where the text gives their times, they are what is to be found in it."""
    if not start or not end:
        return False
    names = start[0][0], end[0][0]

    def gives_times(row: RawRow) -> bool:
        said = {seconds(time) for text in _sentences(row) for time in _TIME_IN_TEXT.findall(text)}
        return all(seconds(row[name]) in said for name in names)

    return not mostly(gives_times, [row for row in columns.rows if not any(blank(row.get(name)) for name in names)])


def _sentences(value: Any) -> list[str]:
    """Return the strings in a value that have several words, which ids and paths seldom do."""
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _sentences(item)]
    return [value] if isinstance(value, str) and " " in value else []


def _warn_of_unread_times(columns: Columns) -> None:
    def holds_times(cell: Any) -> bool:
        value = structured(cell)
        return seconds(value) is not None or (isinstance(value, list) and any(map(holds_times, value)))

    free = [name for name in columns.free() if name not in columns.used and folded(name) not in columns.reserved]
    names = [name for name in free if _ALIKE.fullmatch(folded(name)) and mostly(holds_times, columns.values([(name,)]))]
    if len(names) == 1 and mostly(_is_pair, columns.values([(names[0],)])):
        start, end = f"{names[0]}.0", f"{names[0]}.1"
    elif starts := [name for name in names if re.search("start|begin|^from$", folded(name))]:
        start, end = starts[0], next((name for name in names if re.search("end|stop|^to$", folded(name))), "NAME")
    else:
        return
    columns.warnings.append(
        f"{', '.join(map(repr, names))} may mark a clip, but each video is used whole. If these are seconds, cut it "
        f"with {column_flag('video_start', start)} {column_flag('video_end', end)}. To keep it whole, as when the "
        "model is to find the times, add --column video_start="
    )


def _warn_of_unread_rate(columns: Columns) -> None:
    """Warn of an `fps` beside frames. It may be their rate, or that of the video from which they were taken."""

    def are_frames(cell: Any) -> bool:
        value = structured(cell)
        if isinstance(value, list):
            return any(map(are_frames, value))
        return isinstance(value, str) and (media_kind(value) == "image" or "." not in value.rpartition("/")[2])

    name = next((name for name in columns.free() if folded(name) in ("fps", "frame_rate")), None)
    if name is None or "sample_fps" in columns.named or columns.settings.sample_fps:
        return
    template = columns.named["videos"] if "videos" in columns.path_fields else None
    if mostly(are_frames, [template] if template else columns.values(columns.chosen["videos"])):
        columns.warnings.append(
            f"{name!r} may be the rate of the frames, which are taken to be 2 a second. To use it, add "
            f"{column_flag('sample_fps', name)}. Otherwise give their rate with --sample-fps"
        )
