import json
import os
import re
import subprocess
import sys

import pytest
import typer

from tests.support.cli import read_rejected, vlmprep, write_jsonl
from tests.support.reports import command
from tests.support.rows import questions
from vlmprep.cli import app


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_jsonl(tmp_path / "a.jsonl", questions(10))


@pytest.mark.parametrize(
    "command", ["prepare", "convert", "tokenize", "pack", "inspect", "check", "copy", "prepare-geometry3k"]
)
def test_help_has_an_example(command):
    assert f"  vlmprep {command} " in vlmprep(command, "--help").stdout


def test_help_lists_every_flag_once_and_the_everyday_ones_first():
    for name, own in typer.main.get_command(app).commands.items():
        sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", command(name, "--help").stdout, re.M))
        listed = {title: re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M) for title, text in sections.items()}
        flags = [next(x for x in param.opts if x[:2] == "--") for param in own.params if param.opts[0][0] == "-"]
        assert sorted(flag for group in listed.values() for flag in group) == sorted([*flags, "--help"])
        assert next(title for title in listed if listed[title]) == "Everyday options"
        assert max(map(len, listed.values())) <= 12


@pytest.mark.slow
def test_stdout_holds_only_the_json_that_was_asked_for():
    done = vlmprep("convert", "a.jsonl", "-o", "out", "--json")
    assert json.loads(done.stdout)["counts"]["written"] == 10
    assert "prompt <- question" in done.stderr
    assert "\x1b" not in done.stderr
    assert vlmprep("convert", "a.jsonl", "-o", "other").stdout == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert b.jsonl -o out", "b.jsonl"),
        ("convert a.jsonl", "-o OUT"),
        ("convert a.jsonl -o out --limit many", "--limit 'many'"),
        ("convert a.jsonl -o out -c none.yaml", "none.yaml"),
        ("convert a.jsonl -o out --column prompt=nothing", "nothing"),
        ("prepare a.jsonl -o out -m ./nowhere", "nowhere"),
        ("pack . -o out", "not a vlmprep dataset"),
    ],
)
def test_wrong_usage_gets_one_message_and_leaves_nothing_behind(arguments, message):
    assert message in vlmprep(*arguments.split(), status=2).stderr.partition("error: ")[2]
    assert os.listdir() == ["a.jsonl"]


@pytest.mark.slow
def test_too_many_rejections_fail_the_run_but_are_listed(source):
    source.write_text(source.read_text() + "{broken\n" * 2)
    error = vlmprep("convert", "a.jsonl", "-o", "out", status=1).stderr
    assert "a.jsonl row 11" in error
    assert [line["row"] for line in read_rejected("out")] == [11, 12]
    assert not os.path.exists("out/manifest.json")
    assert "resuming" in vlmprep("convert", "a.jsonl", "-o", "out", "--max-rejected", "0.2").stderr
    vlmprep("convert", "a.jsonl", "-o", "out", status=1)


@pytest.mark.slow
def test_a_script_needs_no_main_guard_to_use_workers(tmp_path):
    write_jsonl("b.jsonl", questions(5))
    script = "import vlmprep\nprint(vlmprep.convert(['a.jsonl', 'b.jsonl'], out='out', workers=2)['counts']['read'])"
    (tmp_path / "job.py").write_text(script)
    assert subprocess.run([sys.executable, "job.py"], capture_output=True, text=True, check=True).stdout == "15\n"


def test_completion_offers_flags():
    words = {"_VLMPREP_COMPLETE": "complete_bash", "COMP_WORDS": "vlmprep prepare --max-l", "COMP_CWORD": "2"}
    assert vlmprep(env=os.environ | words).stdout.split() == ["--max-length"]
