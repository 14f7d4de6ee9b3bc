"""The rows of vlmprep's own `chat` stage."""

from collections import Counter
from typing import Any

import msgspec

from vlmprep.errors import RowError
from vlmprep.records import MEDIA_KINDS, Chat, Reason
from vlmprep.sources.layouts.layout import Layout, add_default_system


class StoredLayout(Layout):
    def __init__(self, system: str | None = None) -> None:
        self._system = system
        self.unused = []
        self.hints = []
        self.has_media = True

    def with_system(self, system: str | None) -> "StoredLayout":
        return StoredLayout(system)

    def describe(self) -> str:
        return "vlmprep chats"

    def convert(self, row: dict[str, Any], position: int, source: str, media_base: str, notes: Counter[str]) -> Chat:
        try:
            chat = msgspec.convert(row, Chat)
        except (msgspec.ValidationError, ValueError) as error:
            own = row.get("id") if isinstance(row, dict) else None
            identifier = own if isinstance(own, str) else str(position)
            raise RowError(Reason.UNREADABLE, f"not a chat as vlmprep stores it: {error}", identifier) from None
        places = [part.type for message in chat.messages for part in message.content if part.type != "text"]
        if places or chat.images or chat.audios or chat.videos:
            for kind, media in zip(MEDIA_KINDS, (chat.images, chat.audios, chat.videos), strict=True):
                if places.count(kind) != len(media):
                    message = f"the conversation has {places.count(kind)} {kind} part(s) but the row has {len(media)}"
                    raise RowError(Reason.MEDIA_MISMATCH, message, chat.id)
        add_default_system(chat, self._system)
        return chat


STORED = StoredLayout()
