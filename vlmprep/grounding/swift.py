"""ms-swift's form of boxes: a row's `objects`, whose items `<ref-object>` and `<bbox>` in the text take in turn."""

import re
from collections import Counter
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from vlmprep.grounding.marks import MARK, TextPlace, bad_box, check_no_marks, rewritten
from vlmprep.records import Box, BoxScale, Chat, Grounding, Message

# `<bbox>` that is closed again, as in `<bbox>[1, 2, 3, 4]</bbox>`, is someone's own tag.
SWIFT_MARK = re.compile(r"<ref-object>|<bbox>(?![^<]*</bbox>)")

_JSON_KEY = re.compile(r"""["']\s*:[\s\[]*(?:<bbox>\s*,\s*)*\Z""")
_NEAR = 400  # How many characters before a mark its key is looked for.
_BETWEEN = re.compile(r"[\s,;:]*")  # What may stand between a phrase and its boxes.


def with_objects(chat: Chat, refs: list[str], boxes: list[Box], scale: BoxScale) -> Chat:
    """Return the chat with these as its grounding, and our numbered marks in place of ms-swift's.

    A box is labelled with the phrase just before it. Failing that, it takes the phrase of its own number if each box
    has one, or else the only phrase of the question.
    """
    check_no_marks(chat)
    taken: Counter[str] = Counter()
    placed: list[Box] = []
    asked: list[str] = []  # The phrases of the latest user turn.
    question: Message | None = None

    def change(text: str, place: TextPlace) -> str:
        nonlocal question
        if place.message.role == "user" and place.message is not question:
            question = place.message
            asked.clear()
        last_ref: tuple[str, int] | None = None  # With the place where its mark ends.

        def mark(found: re.Match[str]) -> str:
            nonlocal last_ref
            kind = "bbox" if found[0] == "<bbox>" else "ref"
            number = taken[kind]
            taken[kind] += 1
            if kind == "ref" and number < len(refs):
                last_ref = refs[number], found.end()
                if place.message is question:
                    asked.append(refs[number])
            elif kind == "bbox" and number < len(boxes):
                label: str | None
                if last_ref and _BETWEEN.fullmatch(text, last_ref[1], found.start()):
                    label, last_ref = last_ref[0], (last_ref[0], found.end())
                elif len(refs) == len(boxes):
                    label = refs[number]
                else:
                    label = asked[0] if len(asked) == 1 else None
                bare = place.is_arguments or _JSON_KEY.search(text, max(0, found.start() - _NEAR), found.start())
                placed.append(replace(boxes[number], label=label, bare=bool(bare)))
            return f"<{kind}_{number}>"

        return SWIFT_MARK.sub(mark, text)

    chat = rewritten(chat, change)
    if taken["bbox"] != len(boxes):
        raise bad_box(f"the text has {taken['bbox']} <bbox> mark(s), but `objects` has {len(boxes)} in its bbox")
    if taken["ref"] > len(refs):
        raise bad_box(f"the text has {taken['ref']} <ref-object> mark(s), but `objects` has {len(refs)} in its ref")
    chat.grounding = Grounding(placed, refs[: taken["ref"]], scale=scale)
    return chat


def as_objects(chat: Chat) -> tuple[Chat, dict[str, Any]]:
    """Return the chat with ms-swift's marks, and the `objects` that go with them."""
    assert chat.grounding
    grounding = chat.grounding
    objects: dict[str, Any] = {"ref": [], "bbox": [], "bbox_type": "norm1", "image_id": []}

    def mark(found: re.Match[str]) -> str:
        if found[1] == "ref":
            objects["ref"].append(grounding.refs[int(found[2])])
            return "<ref-object>"
        box = grounding.boxes[int(found[2])]
        objects["bbox"].append(box.coordinates)
        objects["image_id"].append(box.image)
        return "<bbox>"

    chat = rewritten(chat, lambda text, _: MARK.sub(mark, text))
    labels = [box.label for box in grounding.boxes]
    if not objects["ref"] and None not in labels:  # ms-swift ignores phrases that no mark takes.
        objects["ref"] = labels
    return replace(chat, grounding=UNSET), objects
