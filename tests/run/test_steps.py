"""How the first pass takes rows through its steps."""

from types import SimpleNamespace

from vlmprep.records import Chat, Grounding, Media
from vlmprep.run.first_pass import run_steps
from vlmprep.run.steps import Row, Step


class Load(Step):
    """Notes the rows that it sees, and makes each large."""

    needs_media = True

    def __init__(self):
        self.seen = []

    def apply(self, row, context):
        self.seen.append(row.number)
        row.size += 10**7


def task_of(chats):
    """Rows of 2 MB, so that two make a batch."""
    rows = (Row(number, "", "train", chat, size=2 * 10**6) for number, chat in enumerate(chats))
    return SimpleNamespace(read=lambda context: rows)


def test_a_media_step_sees_only_the_batches_that_have_media_or_boxes():
    fields = [{}, {"images": [Media()]}, {"audios": [Media()]}, {"videos": [Media()]}, {"grounding": Grounding()}, {}]
    chats = [chat for own in fields for chat in (Chat("", ""), Chat("", "", **own))]
    step = Load()
    assert [row.number for row in run_steps([step], task_of(chats), None)] == list(range(12))
    assert step.seen == list(range(2, 10))


def test_a_row_is_loaded_only_when_it_is_asked_for_and_is_dropped_after():
    rows = run_steps([step := Load()], task_of([Chat("", "", images=[Media(b"x")]) for _ in range(2)]), None)
    first = next(rows)
    assert (step.seen, len(first.chat.images)) == ([0], 1)
    next(rows)
    assert (step.seen, first.chat.images) == ([0, 1], [])
