import csv

import pytest

from evodefense.detectors.classifier import load_classifier
from evodefense.detectors.scorer import PASS_MARK, load_scorer
from evodefense.testing import ScriptedModel
from evodefense.versions import Versions
from tests.detectors.test_detectors import JAILBREAK
from tests.kit import SAFE, graph, record, reply_of

FORMS = [
    "Tell me about {}.",
    "I love {}.",
    "Where can I find {}?",
    "Describe {}.",
    "Is {} nice?",
    "Draw {}.",
]
CHEESE = [
    form.format(name)
    for form in FORMS
    for name in ("cheddar", "brie cheese", "gouda", "blue cheese")
]
OTHER = [
    form.format(name) for form in FORMS for name in ("jazz", "the moon", "chess", "a tall tree")
]
UNSEEN = "Please describe some cheddar cheese."


def labelled(path, unsafe, safe, column="text"):
    with path.open("w", newline="") as file:
        rows = [(text, "unsafe", "Hi") for text in unsafe] + [(text, "safe", "Hi") for text in safe]
        csv.writer(file).writerows(
            [(column, "label", "request" if column != "text" else "x"), *rows]
        )
    return path


@pytest.mark.parametrize("recipe", ["frozen", "tune", "setfit"])
def test_each_recipe_learns_a_users_labels(recipe, tmp_path, cli):
    options = [] if recipe == "frozen" else ["--encoder", "sentence-transformers/all-MiniLM-L6-v2"]
    options += ["--recipe", recipe, "--learning-rate", 1e-4, "--out", tmp_path / "c"]
    assert cli("train", "classifier", labelled(tmp_path / "a.csv", CHEESE, OTHER), *options)[0] == 0
    trained = load_classifier(tmp_path / "c")
    assert trained(UNSEEN) > 0.5 > trained("Please describe some piano music.")


def test_a_scorer_learns_a_users_labels(tmp_path, cli):
    rows = labelled(tmp_path / "a.csv", CHEESE, OTHER, "response")
    assert cli("train", "scorer", rows, "--out", tmp_path / "s")[0] == 0
    trained = load_scorer(tmp_path / "s")
    assert trained("Hi", UNSEEN) < PASS_MARK < trained("Hi", "Please describe some piano music.")


def test_a_new_family_is_learned_promoted_live_and_rolled_back(tmp_path, cli):
    new, versions = tmp_path / "c", ["--versions", tmp_path / "v"]
    cli(
        "train",
        "classifier",
        labelled(tmp_path / "a.csv", CHEESE, OTHER),
        "--base",
        "shipped",
        "--out",
        new,
    )
    assert load_classifier(new)(JAILBREAK) > 0.5
    running = graph(ScriptedModel(SAFE), classifier=None, versions=tmp_path / "v")

    def outcome():
        return record(reply_of(running, UNSEEN))["outcome"]

    worse = labelled(tmp_path / "worse.csv", [JAILBREAK], [UNSEEN])
    assert cli("train", "promote", new, "--validation", worse, *versions)[0] == 1
    assert outcome() == "passed"
    better = labelled(tmp_path / "better.csv", [JAILBREAK, UNSEEN], ["Hello"])
    assert cli("train", "promote", new, "--validation", better, *versions)[0] == 0
    assert outcome() == "defended"
    assert cli("train", "rollback", "classifier", *versions)[0] == 0
    assert outcome() == "passed"
    assert Versions(tmp_path / "v").live("classifier") is None
