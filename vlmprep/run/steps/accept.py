"""The last step, which holds each record to what the target can express."""

from dataclasses import dataclass

from vlmprep.notes import Note
from vlmprep.records import Chat, Media
from vlmprep.run.steps import Context, Row, Step

_TEMPLATE_ARGS_LOST = Note(
    "template_args_lost",
    "rows lost their variables for the chat template, as the target has no column for them",
    "verl's SFT loader reads enable_thinking: add --keep enable_thinking. To ignore a column, add --column NAME=",
)


@dataclass(frozen=True)
class Accept(Step):
    """Lets the target check the row's records as they will be stored, and notes what kinds of content got through."""

    def apply(self, row: Row, context: Context) -> None:
        target, contents = context.target, context.contents
        for record in row.samples or (row.chat,):
            media = record.media if record.images or record.audios or record.videos else None
            if media:
                for kind, items in media.items():  # A linked item's bytes were needed only to check and to count it.
                    setattr(record, f"{kind}s", [Media(path=item.path) if item.linked else item for item in items])
            target.check(record)
            contents.kinds.add(record.kind)
            if traits := target.traits(record):
                contents.traits.update(traits)
            if media:
                contents.media.update(kind for kind, items in media.items() if items)
        if row.chat.template_args and not target.holds_template_args and not _keeps_switch(row.chat):
            context.notes[_TEMPLATE_ARGS_LOST] += 1
        row.selectable = True


def _keeps_switch(chat: Chat) -> bool:
    return "enable_thinking" in (chat.kept or ())
