"""Notes: what a run changed or noticed in rows that it still wrote. The manifest counts them."""

from collections import Counter
from typing import NamedTuple


class Note(NamedTuple):
    """One kind of remark about rows. Each is defined beside the code that makes it.

    Programs go by `code`, which never changes. `text` is for people, and is worded to follow a number.
    """

    code: str
    text: str
    advice: str = ""  # A note that has advice is also a warning: it may mean that the rows will harm the model.


Notes = Counter[Note]


def counted_note(text: str, count: int) -> str:
    return f"1 of the {text}" if count == 1 else f"{count:,} {text}"
