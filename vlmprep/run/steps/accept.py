"""The last step, which holds each record to what the target can express."""

from dataclasses import dataclass

from vlmprep.records import Media
from vlmprep.run.steps import Context, Row, Step


@dataclass(frozen=True)
class Accept(Step):
    """Lets the target check the row's records as they will be stored, and notes what kinds of content got through."""

    def apply(self, row: Row, context: Context) -> None:
        target, contents = context.target, context.contents
        for record in row.samples or (row.chat,):
            media = record.media if record.images or record.audios or record.videos else {}
            for items in media.values():  # A linked item's bytes were needed only to check and to count it.
                items[:] = [Media(path=item.path) if item.linked else item for item in items]
            target.check(record)
            contents.kinds.add(record.kind)
            contents.traits.update(target.traits(record))
            if media:
                contents.media.update(kind for kind, items in media.items() if items)
        row.selectable = True
