"""Learned skeletons must give what rendering gives, also on templates that look at the text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import assistant, turn, user
from vlmprep.encoding.template.dialect import Dialect, learn_boundaries
from vlmprep.encoding.template.skeletons import Skeletons
from vlmprep.records import ToolCall


def template(body):
    return "{% for m in messages %}{% set c = m.content %}<|{{ m.role }}|>" + body + "<|end|>{% endfor %}"


BOUNDARIES = learn_boundaries(Dialect(template("{{ c }}"), {}))

PROVABLE = [
    "{{ c }}",
    "{{ c | trim }}",
    "{{ ('a ' ~ c ~ ' ').rstrip() }}",
    "{{ c.lstrip('\\n') if c else 'nothing' }}",
    "{{ c }}{{ '!' if c | length > 0 }}",
    "{{ c }}{{ '!' if 'ab' in c }}",
    "{{ c }}{{ '!' if 'xab' in 'x' + c }}",
    "{{ c }}{{ '!' if 'xay' in 'x' + c + 'y' }}",
    "{{ c }}{{ '!' if c == 'a' }}",
    "{{ c }}{{ '!' if c.endswith('b') }}",
    "{{ c }}{{ '!' if c is eq('a') }}",
    "{{ c }}{{ [m] | selectattr('content', 'equalto', 'a') | list | length }}",
    "{{ c.split('</think>')[-1] }}",
    "{{ c.replace('b', 'B') }}",
    "{{ c | replace('\\n', ' ') }}",
    "{% macro show(x) %}[{{ x }}]{% endmacro %}{{ c }}{{ '!' if '[a' in show(c) }}",
    "{% set block %}{{ c }}{% endset %}{{ block }}{{ '!' if block.startswith('a') }}",
]
UNPROVABLE = [
    "{{ c }}{{ c | length }}",
    "{{ c }}{{ '!' if c | length > 2 }}",
    "{{ c }}{{ '!' if 0 < c | length < 2 }}",
    "{{ c }}{{ (c | length) + 1 }}",
    "{{ c }}{{ c[0] == 'a' }}",
    "{{ c }}{{ c[:1] == 'a' }}",
    "{{ c }}{{ c.0 == 'a' }}",
    "{{ c }}{{ (c | first) == 'a' }}",
    "{{ c }}{{ [c] | map('length') | sum > 2 }}",
    "{{ c }}{{ [c, 'aa'] | sort | first == 'aa' }}",
    "{{ c }}{% for letter in c %}{{ '!' if letter == 'a' }}{% endfor %}",
    "{{ c }}{{ c in ['a', 'b'] }}",
    "{{ c }}{{ c in 'ab' }}",
    "{{ c }}{{ c == messages[0].content }}",
    "{{ c }}{{ {'a': 1}.get(c) }}",
    "{{ c }}{{ {'a': 1}[c] }}",
    "{{ c }}{{ 'a' in {c: 1} }}",
    "{{ c }}{{ c is lower }}",
    "{{ c }}{{ c.isalpha() }}",
    "{{ c }}{{ c.find('b') }}",
    "{{ c }}{{ c.split() | length }}",
    "{{ c }}{{ '0' in c }}",
    "{{ c }}{{ loop.changed(c) }}",
    "{{ c | upper }}",
    "{{ c | tojson }}",
    "{{ c.strip('a') }}",
    "{{ [c] }}",
    "{{ '%.2s' % c }}",
    "{{ '{:.2}'.format(c) }}",
]
TEXTS = st.lists(st.sampled_from(["a", "b", "ab", "A", "0", " ", "\n", '"', "</think>"]), max_size=4).map("".join)


@pytest.fixture(scope="module")
def provable():
    dialects = [Dialect(template(body), {}) for body in PROVABLE]
    return [(dialect, Skeletons(dialect, BOUNDARIES)) for dialect in dialects]


@given(question=TEXTS, answer=TEXTS)
def test_a_skeleton_is_used_only_where_it_gives_the_rendered_text(provable, question, answer):
    messages = [user(question), assistant(answer)]
    for dialect, skeletons in provable:
        rendering = skeletons.render(messages, None)
        assert rendering is None or rendering.text == dialect.render(messages), dialect.source


def test_templates_that_copy_trim_or_search_get_a_skeleton(provable):
    assert all(skeletons.render([user("Why?"), assistant(" Thus.\n")], None) for _, skeletons in provable)


@pytest.mark.parametrize("body", UNPROVABLE)
def test_a_template_that_reads_the_text_in_any_other_way_gets_no_skeleton(body):
    assert Skeletons(Dialect(template(body), {}), BOUNDARIES).render([user("Why?"), assistant("Thus.")], None) is None


@pytest.mark.parametrize(
    ("shown", "has_skeleton"),
    [
        ("arguments | tojson", True),
        ("arguments | tojson(ensure_ascii=False)", True),
        ("arguments | tojson(ensure_ascii=True)", False),
        ("arguments | tojson(indent=False)", False),
        ("arguments", False),
        ("arguments.city", False),
        ("arguments | length", False),
        ("'city' in arguments", False),
        ("call | tojson", False),
    ],
)
def test_arguments_get_a_slot_only_where_they_are_written_as_plain_json(shown, has_skeleton):
    calls = "{% for call in m.tool_calls %}{% set arguments = call.function.arguments %}{{ call.function.name }}"
    dialect = Dialect(template("{{ c }}" + calls + "{{ " + shown + " }}{% endfor %}"), {})
    call = ToolCall("weather", '{"city":"K\\u00f6ln"}', "c1")
    messages = [user("Rain?"), assistant(tool_calls=[call]), turn("tool", "Dry", tool_call_id="c1")]
    rendering = Skeletons(dialect, BOUNDARIES).render(messages, None)
    assert (rendering and rendering.text) == (dialect.render(messages) if has_skeleton else None)
