import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlmprep.notation import json2token


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": 1, "b": ["x", "y"]}, "<s_b>x<sep/>y</s_b><s_a>1</s_a>"),
        ({"menu": [{"nm": "Tea"}, {"nm": "Bun"}]}, "<s_menu><s_nm>Tea</s_nm><sep/><s_nm>Bun</s_nm></s_menu>"),
        ({"text_sequence": "a page"}, "a page"),
        ({"text_sequence": "a", "z": None}, "<s_z>None</s_z><s_text_sequence>a</s_text_sequence>"),
        ({}, ""),
        (True, "True"),
    ],
)
def test_values_are_written_in_donuts_notation(value, expected):
    assert json2token(value) == expected


@given(st.lists(st.text("abc", min_size=1), unique=True))
def test_keys_at_any_depth_are_in_reverse_order_or_their_own(keys):
    value = [{"OUTER": dict.fromkeys(keys, 0)}]
    assert re.findall("<s_([abc]+)>", json2token(value)) == sorted(keys)[::-1]
    assert re.findall("<s_([abc]+)>", json2token(value, sort_json_key=False)) == keys
