import csv
import datetime
from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.formats import delimited, workbook
from tests.support.reading import chats, numbered, rejections, texts, texts_of, turns, write
from vlmprep.errors import DataError, UsageError
from vlmprep.notes import Note


@pytest.mark.parametrize(
    "text",
    [
        "question;answer\nOne, two;3,5\nq;a\n",
        "question\tanswer\nOne, two\t3,5\nq\ta\n",
        "question|answer\nOne, two|3,5\nq|a\n",
        "sep=;\nquestion;answer\nOne, two;3,5\nq;a\n",
        'question, answer\n"One, two", "3,5"\nq, a\n',
        '"question", "answer"\n"One, two", "3,5"\n"q", "a"\n',
        'Questions\n\nquestion,answer\n"One, two","3,5"\nq,a\n',
        'Question,\n,\nquestion,answer\n"One, two","3,5"\nq,a\n',
        '# Exported: May 1, 2024\n# By: me\nquestion,answer\n"One, two","3,5"\nq,a\n',
        'In,Out\nQuestion ,Answer \n"One, two","3,5"\nq,a\n',
        ',question,answer,\n0,"One, two","3,5",\n,,,\n1,q,a,\n,,,\n',
    ],
)
def test_a_table_is_found_as_spreadsheets_save_it(text, tmp_path):
    assert texts(write(tmp_path / "a.csv", text)) == [("One, two", "3,5"), ("q", "a")]


@given(
    st.lists(st.tuples(*[st.text('",;\t|\n\r #aé', max_size=10)] * 2), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example(cells=[("\t\n", "")], delimiter="\t", quoting=csv.QUOTE_MINIMAL)
def test_any_text_comes_back_from_csv(tmp_path, cells, delimiter, quoting):
    rows = [{"question": f"{question}?", "answer": f"{answer}!"} for question, answer in cells]
    path = write(tmp_path / "a.csv", delimited(rows, delimiter=delimiter, quoting=quoting))
    try:
        found = texts(path)
    except DataError as error:  # Each line of a quoted cell has the tabs of a whole row.
        assert delimiter == "\t" and "--quoting cells" in str(error)
        assert any("\t" in text and {"\n", "\r"} & set(text) for text in map("".join, cells))
        found = texts(path, quoting="cells")
    assert found == texts_of(rows)


@pytest.mark.parametrize("end", ["\r", "\r\r\n"])
def test_a_cell_keeps_its_line_break_whatever_ends_the_rows(end, tmp_path):
    text = end.join(["question,answer", '"q\nq",a', "r,b", ""])
    assert texts(write(tmp_path / "a.csv", text)) == [("q\nq", "a"), ("r", "b")]


def test_rows_are_numbered_by_their_first_line_and_skipped_lines_are_counted(tmp_path):
    notes = Counter()
    found = numbered(write(tmp_path / "a.csv", 'Title\n\nquestion,answer\n"q\n\nq",a\n\nq,a\n'), notes)
    assert [number for number, _ in found] == [4, 8]
    assert notes == {Note("lines_above_header", "lines above a table's header were skipped"): 1}


def test_a_value_that_looks_like_a_name_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(UsageError, match="Columns found: kind, wording"):
        chats(write(tmp_path / "a.csv", "kind,wording\nnote,one\ntext,two\nnote,three\n"))


def test_a_header_is_found_by_the_names_that_the_user_gives(tmp_path):
    path = write(tmp_path / "a.csv", "Export;today\nFrage;Antwort\nq;a\n")
    assert texts(path, column={"prompt": "Frage"}, response_template="{Antwort}.") == [("q", "a.")]


def test_a_single_column_may_hold_other_separators(tmp_path):
    assert [chat.text for chat in chats(write(tmp_path / "a.csv", 'text\na;b\n"c,d"\ne;f\n'))] == ["a;b", "c,d", "e;f"]


def test_tsv_that_was_written_without_quoting_keeps_its_quotes(tmp_path):
    rows = [('"Stop', "a"), ('"Go" he said', '"b"'), ('5"', "c")]
    assert texts(write(tmp_path / "a.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in rows))) == rows


def test_tsv_whose_quotes_may_have_joined_rows_stops_until_a_flag_says_how_to_read_them(tmp_path):
    rows = [("a", '"I will go,'), ("b", "Plain."), ("c", 'and come home."'), ("d", '"Wholly quoted."')]
    file = write(tmp_path / "a.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in rows))
    with pytest.raises(DataError, match=r"line 2: a quote opens here.*--quoting none.*--quoting cells"):
        texts(file)
    assert texts(file, quoting="none") == rows
    assert texts(file, quoting="cells") == [("a", "I will go,\nb\tPlain.\nc\tand come home."), ("d", "Wholly quoted.")]


@pytest.mark.parametrize("answer", ["def f():\n\treturn 1", "One.\nTwo.", "a\tb\nc\td"])
def test_a_quoted_cell_of_tsv_may_hold_lines_and_tabs(answer, tmp_path):
    rows = [{"question": "q", "answer": answer}] * 2
    assert texts(write(tmp_path / "a.tsv", delimited(rows, delimiter="\t"))) == texts_of(rows)


def test_a_row_with_too_many_cells_or_stray_quotes_is_rejected(tmp_path):
    found = rejections(write(tmp_path / "a.csv", 'question,answer\nq,a\nOne, two,3\n"Go" he said,a\nq,a\n'))
    assert {number: error.reason for number, error in found.items()} == {3: "unreadable", 4: "unreadable"}


def test_a_quote_that_swallows_rows_stops_with_its_line(tmp_path):
    with pytest.raises(DataError, match="line 3: the quotes do not pair up"):
        numbered(write(tmp_path / "a.csv", 'question,answer\nq,a\n"q,a\nq,a\nq,a\n'))


def test_two_columns_of_one_name_are_refused(tmp_path):
    with pytest.raises(DataError, match="2 columns named 'answer'"):
        chats(write(tmp_path / "a.csv", "question,answer,answer\nq,a,b\n"))


def test_a_delimiter_can_be_given(tmp_path):
    assert texts(write(tmp_path / "a.dat", "question^answer\nq,q^a\n"), format="csv", delimiter="^") == [("q,q", "a")]


def test_workbook_cells_become_the_text_that_was_typed(tmp_path):
    values = {"007": "007", 12: "12", 0.1 + 0.2: "0.3", True: "true", datetime.date(2024, 2, 1): "2024-02-01"}
    table = [[], [None, "Report"], [], [None, "Question", "Answer"], *([None, "q", value] for value in values)]
    found = numbered(write(tmp_path / "a.xlsx", workbook(Rows=table)))
    assert [(number, turns(chat)[1]) for number, chat in found] == list(enumerate(values.values(), 5))


def test_the_sheet_with_rows_is_chosen_and_a_doubt_is_asked(tmp_path):
    table = [["question", "answer"], ["q", "a"]]
    path = write(tmp_path / "a.xlsx", workbook(Notes=[["Exported"]], Empty=[], Rows=table))
    assert texts(path) == [("q", "a")]
    path = write(tmp_path / "b.xlsx", workbook(May=table, June=[*table, ["r", "b"]]))
    with pytest.raises(UsageError, match=r"May, June.*--sheet"):
        chats(path)
    assert texts(path, sheet="june") == [("q", "a"), ("r", "b")]
    with pytest.raises(UsageError, match="no sheet 'July'"):
        chats(path, sheet="July")
