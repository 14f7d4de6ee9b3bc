import json

import pytest

from tests.support.layouts import assistant, convert, layout_of, user

CHAT = [user("Q"), assistant("A")]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


@pytest.mark.parametrize(
    "cell",
    [
        [WEATHER],
        WEATHER,
        json.dumps([WEATHER]),
        [json.dumps(WEATHER)],
        [{"type": "function", "function": WEATHER}],
        [{"type": "function", **WEATHER}],
        [{"name": "weather", "input_schema": WEATHER["parameters"]}],
        [{"name": "weather", "parameters": json.dumps(WEATHER["parameters"])}],
    ],
)
def test_tools_in_any_form_become_one_json_text(cell):
    assert convert({"messages": CHAT, "tools": cell}).tools == json.dumps([{"type": "function", "function": WEATHER}])


@pytest.mark.parametrize("cell", ["[]", "", None, [], "a hammer", ["hammer"]])
def test_a_tools_column_with_no_definitions_gives_no_tools(cell):
    assert convert({"messages": CHAT, "tools": cell}).tools is None


def test_nulls_from_parquet_structs_are_dropped_and_the_authors_own_are_kept():
    import pyarrow as pa

    def row(arguments):
        call = assistant(None, tool_calls=[{"name": "f", "arguments": arguments}])
        return {"messages": [user("Q"), call], "tools": [{"name": "f", "parameters": arguments}]}

    padded = pa.Table.from_pylist([row({"a": 1}), row({"b": "é"})]).to_pylist()[1]
    chat = convert(padded, columnar=True)
    assert chat.messages[1].tool_calls[0].arguments == '{"b": "é"}' and "null" not in chat.tools
    assert convert(padded).messages[1].tool_calls[0].arguments == '{"a": null, "b": "é"}'
    assert convert(row('{"a": null}'), columnar=True).messages[1].tool_calls[0].arguments == '{"a": null}'


def test_tools_that_the_system_turn_lists_are_not_added_again():
    system = {"from": "system", "value": f"You may call <tools>{json.dumps([WEATHER])}</tools>"}
    row = {"conversations": [system, {"from": "human", "value": "Q"}], "tools": json.dumps([WEATHER])}
    assert convert(row).tools is None and "--column tools=tools" in layout_of(row).hints[0]
    assert "weather" in convert(row, column=["tools=tools"]).tools
