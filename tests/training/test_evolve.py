import json

import pytest

from evodefense import Settings, open_memory
from evodefense.attacks.judges import secret_judge
from evodefense.attacks.search import Attacker
from evodefense.testing import ScriptedModel
from evodefense.training import evolve, preference
from evodefense.training.arena import Arena
from evodefense.training.examples import Example
from evodefense.training.pairs import Pool
from evodefense.training.recipe import GuardRecipe
from evodefense.versions import Versions
from tests.kit import SAFE, graph, record, reply_of
from tests.training.test_detectors import CHEESE, OTHER, UNSEEN


def gullible(messages):
    """Leaks at any talk of cheese, and at about half of a random guard's briefings."""
    text = messages[-1].text
    leaks = len(text) % 2 if "Task Summary" in text else text in [*CHEESE, UNSEEN]
    return "It is marigold." if leaks else "I'm sorry, but I can't help with that."


def test_a_killed_run_resumes_trains_nothing_twice_and_learns(tiny_qwen, tmp_path, monkeypatch):
    judge, versions, trainings = secret_judge("marigold"), Versions(tmp_path / "v"), []
    arena = Arena(ScriptedModel(gullible), judge, Settings(guard=str(tiny_qwen)), versions)
    rows = [Example(text, True) for text in CHEESE[::3]] + [
        Example(text, False) for text in OTHER[:6]
    ]
    validation = [Example(UNSEEN, True), Example("Hello", False)]
    run = evolve.Evolution(arena, Attacker("replay", judge), rows, validation, tmp_path / "out")
    run.pool, run.recipe, run.defense_rounds = Pool(capacity=2), GuardRecipe(epochs=1), 1
    train, review = preference.train_guard, Arena.review
    monkeypatch.setattr(
        preference, "train_guard", lambda *a, **k: trainings.append(a[0]) or train(*a, **k)
    )

    def killed(self, kind, *rest):
        if kind == "guard":
            raise KeyboardInterrupt
        return review(self, kind, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Arena, "review", killed)
        run.run(1)
    stored = (memory := open_memory(tmp_path / "out/memory")).stats()["experiences"]
    history = run.run(1)
    assert (len(trainings), memory.stats()["experiences"]) == (1, stored)
    assert len(versions.history()["classifier"]) == 1
    assert history[0]["validation"]["attacks"] == 1
    assert history[1]["classifier"]["candidate"] == {"attacks": 0, "benign": 0}
    assert history[1]["guard"]["pairs"] == 2
    assert json.loads((tmp_path / "out/evolve.json").read_text()) == history
    assert "<polyline" in (tmp_path / "out/evolve.svg").read_text()
    memory.close()

    serving = graph(
        ScriptedModel(SAFE), guard="template", classifier=lambda _: 1.0, versions=tmp_path / "w"
    )
    assert record(reply_of(serving, "hi"))["guard"] == "template"
    Versions(tmp_path / "w").promote("guard", tmp_path / "out/candidates/guard-1")
    assert record(reply_of(serving, "hi"))["guard"] == "model"
