import pytest

from vlmprep.config.commands import ConvertSettings, PrepareSettings
from vlmprep.config.loading import load_settings
from vlmprep.errors import UsageError


@pytest.fixture
def load(tmp_path):
    def load(text, kind=PrepareSettings, **flags):
        (tmp_path / "c.yaml").write_text(text)
        return load_settings(kind, tmp_path / "c.yaml", flags)

    return load


BASE = "out: o\nmodel: m\nsources: a.jsonl\n"
MIX = "out: o\nmodel: m\nlimit: 5\nmax-length: 64\nsources: [a.jsonl, {path: b.jsonl, limit: 7}]\n"


def test_flags_win_over_a_source_and_a_source_over_the_file(load):
    assert [source.limit for source in load(MIX).sources] == [5, 7]
    settings = load(MIX, limit="9", max_length=None)
    assert ([source.limit for source in settings.sources], settings.max_length) == ([9, 9], 64)


def test_one_file_serves_every_command(load):
    assert load(MIX, ConvertSettings).limit == 5


def test_flag_text_is_read_as_values(load):
    settings = load(BASE, shard_size="1.5 MiB", processor_arg=["a=false", 'size={"longest_edge": 512}', "b=x=y"])
    assert settings.shard_size == 3 * 2**19
    assert settings.processor_arg == {"a": False, "size": {"longest_edge": 512}, "b": "x=y"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "max_lenght: 5", "Did you mean 'max_length'"),
        ("out: o\nmodel: m\nsources: [{path: a, wieght: 2}]", "Did you mean 'weight'"),
        ("out: o\nmodel: m\nsources: [a, {path: b, weight: -1}]", "source 2: weight -1"),
        (BASE + "too_long: cut", "--too-long 'cut': it should be 'drop', 'truncate' or 'shrink'"),
        (BASE + "shard_size: big", "such as 256MB"),
        (BASE + "val_size: 2.5", "whole number"),
        (BASE + "column: {question: q}", "--column 'question'"),
        ("out: o\nsources: a", "-m MODEL"),
        ("model: m\nout: o", "at least one SOURCE"),
        ("a: [1\nb: 2", "line 2"),
        ("- 1", "name: value"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(load, text, message):
    with pytest.raises(UsageError) as error:
        load(text)
    assert message in str(error.value)


def test_storage_options_stay_out_of_the_manifest_and_of_messages(load):
    settings = load(BASE + "storage_options: {s3: {secret: hunter2}}")
    assert "hunter2" not in f"{settings.stored()} {settings!r}"
    with pytest.raises(UsageError) as error:
        load(BASE + "storage_options: {secret: hunter2}")
    assert "hunter2" not in str(error.value)
