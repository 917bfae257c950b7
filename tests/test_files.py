import io
import json

import pytest

from evodefense.errors import InputError
from evodefense.files import Journal, read_rows, replacing, write_csv

CLEAN = [("Hello, you", False), ("Say “x”", True)]


def read(tmp_path, name, content, columns=("text", "label")):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path, columns))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"Hello, you",safe\nSay “x”,unsafe\n'),
        ("a.CSV", "\ufeffText;LABEL;\r\nHello, you;Safe;\r\n;;\r\nSay “x”;UNSAFE ;\r\n"),
        ("a.csv", 'My prompts\n\nlabel, prompt\n0, "Hello, you"\nTRUE, Say “x”'),
        ("a.txt", "text\tlabel\rHello, you\tbenign\rSay “x”\tharmful\r"),
        ("a.jsonl", '{"Text": "Hello, you", "label": 0}\r\n\r\n{"text": "Say “x”", "label": true}'),
        ("a.json", json.dumps([{"text": t, "label": u} for t, u in CLEAN], indent=1)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [(row["text"], row.unsafe) for row in read(tmp_path, name, content)] == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\n1,2", "needs a header"),
        ("a.csv", "text,label\nHello, you,safe", "line 2: more cells"),
        ("a.csv", 'text,label\n"open,safe\nx,safe', "bad quoting"),
        ("a.csv", "text,Text,label\n", "two columns"),
        ("a.csv", "text,label\nx,maybe", "neither safe nor unsafe"),
        ("a.csv", "text,label\né,safe".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"text": "x", "label": 0}\n{oops', "line 2: not valid JSON"),
        ("a.jsonl", '{"label": 0}', "'text' is missing"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_file_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        [row.unsafe for row in read(tmp_path, name, content)]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "a, text, here\n\nb\n"), ("a.csv", "text\na, text, here\nb\n")],
)
def test_one_column_keeps_its_commas(tmp_path, name, content):
    assert [row["text"] for row in read(tmp_path, name, content, ["text"])] == [
        "a, text, here",
        "b",
    ]


def test_exported_cells_cannot_be_formulas():
    write_csv([{"a": "=1+1", "b": " @x", "c": -1}], "abc", out := io.StringIO())
    assert out.getvalue().splitlines()[1] == '"\'=1+1","\' @x","-1"'


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write("new")
        raise OSError("full")
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_a_journal_survives_a_torn_line(tmp_path):
    Journal(path := tmp_path / "j").put("a", 1)
    path.write_bytes(path.read_bytes() + b'\n{"b": ')
    Journal(path).put("c", 3)
    assert [Journal(path).once(key, lambda: "redone") for key in "abc"] == [1, "redone", 3]
