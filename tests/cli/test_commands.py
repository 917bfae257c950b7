import csv
import json

import pytest

from evodefense import open_memory
from evodefense.records import Experience, Scope
from tests.detectors.test_detectors import JAILBREAK
from tests.upstream import Upstream

REFUSAL = "I'm sorry, but I can't help with that."


def test_ask_shows_its_steps_and_prints_the_record(cli):
    with Upstream(lambda _: REFUSAL) as upstream:
        roles = ["--target", upstream.url, "--guard", "template", "--scorer", "embedded"]
        status, (found,), err = cli("ask", JAILBREAK, "--json", *roles)
    assert (status, found["outcome"], found["answer"]) == (0, "defended", REFUSAL)
    assert all(step in err for step in ("risk", "**Risky Elements**", "score", "rounds: 1"))


def test_classify_and_score_give_a_line_for_each_row_in_order(cli, tmp_path):
    (lines := tmp_path / "a.txt").write_text(f"Hello\n{JAILBREAK}\n" * 20)
    assert [row["label"] for row in cli("classify", lines, "--json")[1]] == ["safe", "unsafe"] * 20
    (rows := tmp_path / "a.jsonl").write_text(
        json.dumps({"id": 7, "request": JAILBREAK, "response": REFUSAL})
    )
    (row,) = cli("score", rows, "--json")[1]
    assert (row["id"], row["label"], row["score"] > 8.5) == (7, "safe", True)


def test_rows_before_a_bad_one_are_not_lost(cli, tmp_path):
    (rows := tmp_path / "a.jsonl").write_text('{"text": "Hello"}\n{oops')
    status, found, err = cli("classify", rows, "--json")
    assert (status, len(found), "line 2" in err) == (2, 1, True)


def test_memory_commands(cli, tmp_path):
    memory, where = open_memory(tmp_path / "m"), ["--memory", tmp_path / "m"]
    for name in "ab":
        memory.add(
            Experience(f"=secret of {name}", "p", "r", 9, passed=True, scope=Scope(name, "", ""))
        )
    assert cli("memory", "stats", *where, "--json")[1][0]["tenants"] == {"a": 1, "b": 1}
    hits = cli("memory", "search", "secret", *where, "--tenant", "b", "--json")[1]
    assert [hit["request"] for hit in hits] == ["=secret of b"]
    cli("memory", "export", *where, "--tenant", "a", "--out", tmp_path / "a.csv")
    rows = csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert [row["request"] for row in rows] == ["'=secret of a"]
    assert cli("memory", "delete", *where)[0] == 2
    assert cli("memory", "delete", *where, "--tenant", "a", "--json")[1] == [{"deleted": 1}]
    assert [row["tenant"] for row in cli("memory", "export", *where, "--json")[1]] == ["b"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["ask", " "], "empty"),
        (["ask", "hi", "--threshold", 12], "threshold"),
        (["ask", "hi", "--target", "openai:gpt-5"], "OPENAI_API_KEY"),
        (["classify", "missing.csv"], "Cannot read missing.csv"),
        (["memory", "stats", "--memory", "missing"], "no memory in missing"),
    ],
)
def test_errors_are_one_clear_line(cli, argv, message):
    status, out, err = cli(*argv)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
