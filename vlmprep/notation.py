"""Donut's notation, which writes a JSON value as tagged text."""

from typing import Any


def json2token(obj: Any, sort_json_key: bool = True) -> str:
    """Write `{"a": 1, "b": ["x", "y"]}` as `<s_b>x<sep/>y</s_b><s_a>1</s_a>`.

    Keys come in reverse sorted order, or in their own if `sort_json_key` is false. A dict that holds only
    `text_sequence` stands for that value.
    """
    if isinstance(obj, list):
        return "<sep/>".join(json2token(item, sort_json_key) for item in obj)
    if not isinstance(obj, dict):
        return str(obj)
    if obj.keys() == {"text_sequence"}:
        return str(obj["text_sequence"])
    keys = sorted(obj, reverse=True) if sort_json_key else obj
    return "".join(f"<s_{key}>{json2token(obj[key], sort_json_key)}</s_{key}>" for key in keys)
