"""Reads the variables that a row gives its chat template, such as `enable_thinking`."""

import json
from typing import Any

from msgspec import UNSET, UnsetType

from vlmprep.sources.layouts.values import blank, json_text, malformed, shown, structured, truth

# The columns, by the names that TRL, ms-swift and verl give them.
TEMPLATE_FIELDS = ("chat_template_kwargs", "enable_thinking")


def template_args(kwargs: Any, enable_thinking: Any = None) -> str | UnsetType:
    """Return a row's variables as JSON text, in which equal variables are spelled alike, or UNSET if it has none."""
    given = {} if blank(kwargs) else structured(kwargs)
    if not isinstance(given, dict):
        raise malformed(f"chat_template_kwargs is {shown(kwargs)}, not an object of the chat template's variables")
    # A struct has nulls for the variables of the other rows.
    variables = {str(name): value for name, value in given.items() if value is not None}
    if not blank(enable_thinking):
        variables.setdefault("enable_thinking", enable_thinking)
    if "enable_thinking" in variables:  # A template would take the text "false" for true.
        if (switch := truth(variables["enable_thinking"])) is None:
            raise malformed(f"enable_thinking is {shown(variables['enable_thinking'])}, not true or false")
        variables["enable_thinking"] = switch
    if not variables:
        return UNSET
    return json.dumps(json.loads(json_text(dict(sorted(variables.items())))), ensure_ascii=False)
