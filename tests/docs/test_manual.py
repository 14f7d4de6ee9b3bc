"""The manual's commands, run as they stand. Those of the trainers' and stores' pages are run beside their servers."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from transformers import AutoModelForCausalLM

import vlmprep
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.clips import write_video
from tests.support.families import shared_processor
from tests.support.models import SMOLLM
from tests.support.rows import questions
from tests.support.servers import new_store
from vlmprep.cli import app
from vlmprep.config.commands import COMMANDS
from vlmprep.config.sources import SourceSettings

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("MAKEFLAGS", "MAKELEVEL"):
        monkeypatch.delenv(name, raising=False)


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert found
    return found


def shell(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def python(page, **names):
    for block in blocks(page, "python"):
        exec(block, names)
    return names


@pytest.mark.slow
def test_the_readme_prints_what_it_shows_and_inspect_goes_on_from_it():
    printed = shell(*blocks("README.md", "sh")).splitlines()
    assert set(blocks("README.md", "text")[0].splitlines()) <= set(printed)
    assert python("README.md")["batch"]["pixel_values"].ndim == 5
    assert "LEARN" in shell(blocks("docs/inspect.md", "sh")[0])


@pytest.mark.slow
def test_the_readmes_makefile_builds_rests_and_rebuilds(monkeypatch):
    store = new_store("hdfs", monkeypatch)
    Path("Makefile").write_text(*blocks("README.md", "make"))
    for rows in (100, 150):
        write_jsonl("chats.jsonl", questions(rows))
        shell(f"make HDFS={store.url}/support")
        assert json.loads(store.files("support")["manifest.json"])["counts"]["written"] == rows
        assert "vlmprep" not in shell(f"make HDFS={store.url}/support")


@pytest.mark.slow
def test_the_commands_page():
    shell(*blocks("docs/commands.md", "sh"))
    assert sum(len(pack["ids"]) for pack in read_rows("packed")) == 36
    Path("c.yaml").write_text(*blocks("docs/commands.md", "yaml"))
    assert vlmprep.convert(config="c.yaml", workers=1)["splits"]["train"]["samples"] == 40
    python("docs/commands.md")


@pytest.mark.slow
def test_the_layouts_and_sources_pages(real_data):
    [quiz], [named] = blocks("docs/layouts.md", "sh"), blocks("docs/sources.md", "sh")
    write_jsonl("quiz.jsonl", [{"question": "Which is red?", "choices": ["Grass", "Blood"], "answer": 1}])
    shell(quiz)
    assert [turn["content"][0]["text"] for turn in read_rows("out")[0]["messages"]] == [
        "Which is red?\nA. Grass\nB. Blood",
        "B",
    ]
    shutil.rmtree("out")
    os.symlink(real_data / "llamafactory", "data")
    shell(named)
    assert {row["source"] for row in read_rows("out")} == {"alpaca_en_demo", "mllm_demo"}


@pytest.mark.slow
def test_the_models_page(tmp_path_factory):
    shutil.copytree(shared_processor("qwen2_5_vl", tmp_path_factory), "Qwen/Qwen2.5-VL-3B-Instruct")
    write_video("a.mp4", 20)
    Path("clips.json").write_text('[{"question": "What moves?", "answer": "Noise.", "video": "a.mp4"}]')
    shell(*blocks("docs/models.md", "sh"))
    assert read_rows("out")[0]["video_counts"] == [1]


@pytest.mark.slow
def test_the_collator_and_packing_pages():
    vlmprep.prepare([write_jsonl("a.jsonl", questions(4))], "out", model=SMOLLM, max_length=100, workers=1)
    assert python("docs/collator.md", model=AutoModelForCausalLM.from_pretrained(SMOLLM))["loss"].isfinite()
    calls = re.findall(r"^(knapsack.*?) +# (.*)", *blocks("docs/packing.md", "python"), re.M)
    assert (
        [repr(eval(call, {"knapsack": vlmprep.knapsack})) for call, _ in calls] == [shown for _, shown in calls] != []
    )


@pytest.mark.slow
def test_the_shaping_page():
    Path("shape.py").write_text(*blocks("docs/shaping.md", "python"))
    write_jsonl("passages.jsonl", [{"passage": "P", "qas": [{"q": f"Q{n}", "a": "A", "level": n} for n in (2, 3)]}])
    shell(*blocks("docs/shaping.md", "sh"))
    assert [(row["messages"][0]["content"][0]["text"], row["level"]) for row in read_rows("out")] == [("P\n\nQ3", 3)]


def test_the_architecture_pages_step_is_one_file_and_one_line(tmp_path):
    """It is added to a copy of the package, as the page says."""
    package = shutil.copytree(ROOT / "vlmprep", tmp_path / "vlmprep")
    (package / "run/steps/short.py").write_text(*blocks("docs/architecture.md", "python"))
    [line] = re.findall(r"`(steps.append.*?)`", (ROOT / "docs/architecture.md").read_text())
    last_line = r"(?s)(def _tokenizing_steps.*?\n)(    return)"
    recipe = re.sub(last_line, rf"\1    {line}\n\2", (package / "run/recipe.py").read_text(), count=1)
    (package / "run/recipe.py").write_text(f"from vlmprep.run.steps.short import RejectShort\n{recipe}")
    write_jsonl("a.jsonl", [{"text": "Short."}, {"text": "This one has a good many more tokens than the other."}])
    shell(f"python -m vlmprep tokenize a.jsonl -o out -m {SMOLLM} --max-rejected 1")
    assert [(row["row"], row["message"]) for row in read_rejected("out")] == [(1, "it has fewer than 8 tokens")]


def test_every_file_that_the_architecture_page_names_is_there():
    names = set(re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text()))
    paths = [f"/{path.relative_to(ROOT)}" for folder in ("vlmprep", "tests") for path in (ROOT / folder).rglob("*")]
    missing = {name for name in names if not any(f"/{name}" in path for path in paths)}
    assert missing == {"run/steps/short.py"}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], (
                    page.name,
                    anchor,
                )


def test_every_command_and_setting_is_in_the_manual():
    """A flag counts only as a whole word with its dashes, and a setting that has no flag only as a YAML key."""
    manual = "".join(page.read_text() for page in PAGES)
    missing, flagged = [], set()
    for name, command in typer.main.get_command(app).commands.items():
        missing += [] if re.search(rf"\bvlmprep {name}(?![\w-])", manual) else [name]
        for option in command.params:
            flagged.add(option.name)
            spellings = [re.escape(flag) for flag in option.opts if flag.startswith("-")]
            if spellings and not re.search(rf"(?<![\w-])({'|'.join(spellings)})(?![\w-])", manual):
                missing.append(option.opts[-1])
    keys = {name for command in COMMANDS for name in command.model_fields} | set(SourceSettings.model_fields)
    missing += [key for key in keys - flagged if not re.search(rf"`{key}`|\b{key}:", manual)]
    assert missing == []


@pytest.mark.slow
def test_the_page_on_held_out_rows():
    write_jsonl("questions.jsonl", questions(5))
    write_jsonl("benchmark.jsonl", [{"question": "What is 3?"}])
    shell(*blocks("docs/held-out.md", "sh"))
    Path("c.yaml").write_text(*blocks("docs/held-out.md", "yaml"))
    vlmprep.convert("questions.jsonl", "other", config="c.yaml", workers=1)
    assert [line["id"] for line in read_rejected("out") + read_rejected("other")] == ["3", "3"]


@pytest.mark.slow
def test_the_mixing_page(monkeypatch):
    write_jsonl("chats.jsonl", questions(150))
    write_jsonl("maths.jsonl", questions(50))
    Path("c.yaml").write_text(*blocks("docs/mixing.md", "yaml"))
    mix = vlmprep.tokenize(out="mixed", model=SMOLLM, config="c.yaml", workers=1)["mix"]
    assert [use["tokens"] for use in mix] == pytest.approx([8400, 3600], rel=0.01)
    shell(*blocks("docs/mixing.md", "sh"))
    monkeypatch.setenv("WORLD_SIZE", "4")
    streamed = []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        streamed.append([batch["input_ids"][0].tolist() for batch in python("docs/mixing.md")["batches"]])
    assert len(set(map(len, streamed))) == 1
    assert sorted(ids for own in streamed for ids in own) == sorted(pack["input_ids"] for pack in read_rows("packed"))
