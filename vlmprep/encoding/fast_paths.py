from msgspec import Struct

from vlmprep.records import MediaKind


class FastPaths(Struct, kw_only=True):
    """The fast paths that a run has checked against the stock route. All are off until then."""

    frames: bool = False  # Fill in a template's learned strings in place of rendering it.
    kernel: bool = False  # Tokenize with the compiled encoder.
    sized_media: list[MediaKind] = []  # Count these kinds' tokens without processing their content.
    stock_media: list[MediaKind] = []  # These kinds do not expand in place, so the processor must make the ids.
    stock_text: bool = False  # The processor adds to the text of every chat, so it must make all the ids.
    warnings: list[str] = []
