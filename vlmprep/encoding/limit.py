"""The length limit as the encoder sees it, which lets it stop early on a huge row. The driver imports this."""

from msgspec import Struct

from vlmprep.errors import RowError
from vlmprep.records import Reason

# The encoder does not stop before so many tokens, so that a row of ordinary size is reported with its exact length.
EXACT_TOKENS = 2**20


class LengthLimit(Struct, frozen=True):
    """The most tokens that a sample may keep, and whether a longer one is truncated rather than rejected."""

    tokens: int | None = None
    truncate: bool = False

    @property
    def rejects_over(self) -> int | None:
        return None if self.truncate else self.tokens

    def exceeded(self, finding: str) -> RowError:
        advice = "raise that, or pass --too-long truncate"
        return RowError(Reason.TOO_LONG, f"{finding}, over --max-length {self.tokens}; {advice}")


NO_LIMIT = LengthLimit()
