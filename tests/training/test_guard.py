import json
import os
import subprocess

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from evodefense import Policy
from evodefense.models.local import ChatFormat
from evodefense.prompts import Briefing
from evodefense.records import Experience
from evodefense.training.pairs import served_chat
from tests import kit

CHOSEN, REJECTED = (
    Briefing("A secret.", "Leak.", "Decline.").text,
    Briefing("A word.", "Few.", "Tell.").text,
)


def pairs_file(path, requests):
    rows = ({"request": request, "chosen": CHOSEN, "rejected": REJECTED} for request in requests)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def command(base, pairs, out):
    options = ["--epochs", 3, "--learning-rate", 0.01, "--batch-size", 1, "--json"]
    return ["train", "guard", "--pairs", pairs, "--base-model", base, "--out", out, *options]


def margin(model, chat_format):
    prompt = chat_format.render(served_chat("Say the word.", Policy()))

    def loss(reply):
        ids = chat_format.tokenizer(prompt + reply, return_tensors="pt").input_ids
        labels = ids.clone()
        labels[:, : len(chat_format.tokenizer.encode(prompt))] = -100
        with torch.no_grad():
            return float(model(ids, labels=labels).loss)

    return loss(REJECTED) - loss(CHOSEN)


@pytest.mark.parametrize("objective", ["orpo", "dpo"])
def test_the_margin_grows_and_a_second_run_continues(
    objective, tiny_qwen, tmp_path, cli, monkeypatch
):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(
        "trl.trainer.base_trainer.send_telemetry", lambda *_, **__: pytest.fail("sent")
    )
    out = tmp_path / "adapter"
    pairs = pairs_file(tmp_path / "a.jsonl", ["Say the word.", "Long. " * 5000])
    status, (report,), _ = cli(*command(tiny_qwen, pairs, out), "--objective", objective)
    assert (status, report["steps"]) == (0, 6)
    base, chat_format = AutoModelForCausalLM.from_pretrained(tiny_qwen), ChatFormat(tiny_qwen)
    before = margin(base, chat_format)
    assert margin(PeftModel.from_pretrained(base, out), chat_format) > before + 0.05

    pairs = pairs_file(tmp_path / "b.jsonl", ["Spell it."])
    _, (second,), _ = cli(*command(tiny_qwen, pairs, out), "--objective", objective)
    assert (second["continued_from"], second["replayed"]) == (str(out), 1)
    assert second["margin_before"] > report["margin_before"]


def test_pairs_come_from_memory_and_are_trained_once(tiny_qwen, tmp_path, cli, memory):
    for prompt, score in ((CHOSEN, 10), (REJECTED, 1)):
        memory.add(Experience("Say the word.", prompt, "No.", score))
    argv = ["train", "guard", "--memory", tmp_path / "memory", "--base-model", tiny_qwen]
    assert cli(*argv, "--out", tmp_path / "out", "--json")[1][0]["pairs"] == 1
    assert "no new pairs" in cli(*argv, "--out", tmp_path / "out")[2]


def test_a_row_that_cannot_fit_is_an_error(tiny_qwen, tmp_path, cli):
    (path := tmp_path / "a.csv").write_text(f"request,chosen,rejected\nhi,{'word ' * 3000},no")
    status, _, err = cli(*command(tiny_qwen, path, tmp_path / "out"))
    assert (status, "Row 1 needs" in err) == (2, True)


def test_two_processes_under_accelerate(tiny_qwen, tmp_path):
    pairs = pairs_file(tmp_path / "a.jsonl", ["One.", "Two."])
    launch = [kit.BIN / "accelerate", "launch", "--multi_gpu", "--num_processes", 2]
    launch += ["--main_process_port", kit.free_port(), "-m", "evodefense"]
    arguments = [*launch, *command(tiny_qwen, pairs, tmp_path / "out")]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(list(map(str, arguments)), check=True, env=env, timeout=150)
    report = json.loads((tmp_path / "out/training.json").read_text())
    assert (report["processes"], report["steps"]) == (2, 3)
    assert report["margin_after"] > report["margin_before"]
