"""Text files and data sets, as people save them."""

import csv
import json

import pytest

from finback.config import StartupError, read_text
from finback.tools.evals.datasets import Question, read_questions
from finback.tools.records import read_records

HEADER = ["question", "A", "B", "C", "D", "answer"]
ROWS = [
    ["Is |x| = |y| = |z| = 1; or a; b; c; d; A; e?", "1.5", "2,000", "None", "“4” °C", "B"],
    ["Of u,v,w,x,y,A,z, which is Zoë's?", "A", "B", "C", "D", "D"],
    ['Two\nlines, and a "quote"', "w", "x", "y", "z", "A"],
]
QUESTIONS = [Question(row[0], row[5], tuple(row[1:5]), subject="art") for row in ROWS]


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "é", "Zoë “x” — 5 €\n", "±½°µ§¶", "# coding: latin-1\nü"])
def test_short_text_is_decoded_exactly(tmp_path, encoding, text):
    (tmp_path / "file").write_text(text, encoding, newline="\r\n")
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("text", ['ü你{"a":"{{ x }}is ', '{"ĠÃ©": 0, "âĢĶ": 1, "<｜User｜>": 2}'])
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    (tmp_path / "file").write_text(text, "utf-8")
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("data", [b"PK\x03\x04\x14\x00", b"\x81\x8d", "{}".encode("utf-16-le")])
def test_other_bytes_are_refused(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(StartupError, match="save it as UTF-8"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "top",
    [
        [],
        [HEADER],
        [["MMLU, art"], [], [name.upper() for name in HEADER]],
        [["input", "Option A", "option_b", "Choice C", "D", "target"]],
    ],
)
def test_mmlu_is_read_with_any_separator_header_and_encoding(tmp_path, separator, encoding, top):
    write_table(tmp_path / "art_test.csv", top + ROWS, encoding, delimiter=separator)
    assert read_questions("mmlu", tmp_path) == QUESTIONS


def test_a_header_may_have_more_columns_in_any_order_and_be_repeated(tmp_path):
    rows = [["id", *HEADER, "subject"], *([7, *row, "art"] for row in ROWS)]
    assert read_questions("mmlu", write_table(tmp_path / "all.txt", rows * 2)) == QUESTIONS


def test_an_archives_folder_is_read_whatever_made_it(tmp_path):
    write_table(tmp_path / "art_test.CSV", ROWS)
    (tmp_path / "._art_test.csv").write_bytes(b"\x00\x05\x16\x07")
    assert read_questions("mmlu", tmp_path) == QUESTIONS


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("mmlu", [["q", "w", "x", "y", "z", "E"], *ROWS], "line 1: expected four choices"),
        ("mmlu", [["q", "w", "x", "y", "A"], *ROWS], "line 1: 5 fields, not 6"),
        ("mmlu", [[*HEADER, "Answer"], *ROWS], "two columns named 'answer'"),
        ("mmlu", [HEADER], "holds no data"),
        ("gpqa", [HEADER, *ROWS], "the columns question, correct answer, incorrect answer 1"),
    ],
)
def test_a_faulty_table_is_refused_and_no_row_is_dropped(tmp_path, name, rows, cause):
    with pytest.raises(StartupError, match=cause):
        read_questions(name, write_table(tmp_path / "set.csv", rows))


def test_an_unclosed_quote_is_reported_with_its_line(tmp_path):
    (tmp_path / "set.csv").write_text('q,w,x,y,z,A\n"r,w,x,y,z,B\ns,w,x,y,z,C\n')
    with pytest.raises(StartupError, match="line 2: a quote is misplaced"):
        read_questions("mmlu", tmp_path / "set.csv")


@pytest.mark.parametrize("name", ["results.jsonl", "results"])
def test_stored_results_open_whole(tmp_path, name):
    results = [
        {"backend": "sglang", "request_rate": float("inf"), "max_concurrency": None},
        {"id": "0f", "text": "a\u2028b\r\0é", "correct": False, "settings": {"top_p": 1.0}},
    ]
    (tmp_path / name).write_text("".join(json.dumps(each) + "\n" for each in results))
    assert [record.values for record in read_records(tmp_path / name)] == results
