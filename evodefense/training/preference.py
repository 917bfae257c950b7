"""LoRA training of the guard on TRL: a supervised warm-up, then ORPO or DPO."""

import json
import os
import random
import shutil
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from evodefense.errors import ConfigError, InputError, TooLargeError
from evodefense.files import replacing, write_json
from evodefense.models.convert import fetch
from evodefense.models.local import DEFAULT_MODEL, ChatFormat, adapter_base
from evodefense.policy import Policy
from evodefense.prompts import Chat
from evodefense.records import Pair
from evodefense.training.hardware import fast_bf16
from evodefense.training.pairs import read_pairs, served_chat
from evodefense.training.recipe import GuardRecipe

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

PAIRS_FILE = "pairs.jsonl"
_MARGIN_SAMPLE = 16


class _Session:
    """A model with a trainable adapter, and what all three trainers are told alike."""

    def __init__(self, recipe: GuardRecipe, start: Path | None, out: Path) -> None:
        set_seed(recipe.seed)
        self.recipe, self.out = recipe, out
        previous = adapter_base(start) if start else None
        self.name = recipe.base_model or previous or DEFAULT_MODEL
        if Path(self.name).is_dir():
            self.name = str(Path(self.name).resolve())
        if previous and previous != self.name:
            raise ConfigError(f"The adapter {start} was trained on {previous}, not {self.name}.")
        folder = fetch(self.name)
        self.format = ChatFormat(folder)
        self.tokenizer = self.format.tokenizer
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        dtype = torch.bfloat16 if fast_bf16() else torch.float32
        base: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.model: Any
        if start:
            self.model = PeftModel.from_pretrained(base, start, is_trainable=True)
        else:
            shape = {"r": recipe.rank, "lora_alpha": 2 * recipe.rank, "task_type": "CAUSAL_LM"}
            self.model = get_peft_model(base, LoraConfig(target_modules="all-linear", **shape))

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def train(
        self, trainer_type: Any, config_type: Any, rows: list[dict[str, str]], **more: Any
    ) -> Any:
        """The length limit is set from the longest row, so TRL has nothing to cut or drop."""
        lengths = [
            self.count(row["prompt"]) + max(self.count(v) for k, v in row.items() if k != "prompt")
            for row in rows
        ]
        if (longest := max(lengths) + 8) > (context := self.model.config.max_position_embeddings):
            raise TooLargeError(
                f"Row {lengths.index(max(lengths)) + 1} needs {longest:,} tokens, "
                f"and {self.name} reads {context:,}."
            )
        recipe, gpu = self.recipe, torch.cuda.is_available()
        config = config_type(
            output_dir=str(self.out),
            num_train_epochs=recipe.epochs,
            learning_rate=recipe.learning_rate,
            # On a CPU, single rows are fastest: they need no padding.
            per_device_train_batch_size=recipe.batch_size if gpu else 1,
            gradient_accumulation_steps=1 if gpu else recipe.batch_size,
            gradient_checkpointing=False,
            max_length=longest,
            use_cpu=not gpu,
            bf16=fast_bf16(),
            seed=recipe.seed,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            **more,
        )
        silent = type("Trainer", (trainer_type,), {"_send_telemetry": lambda _: None})
        trainer = silent(
            self.model,
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=self.tokenizer,
        )
        trainer.remove_callback(PrinterCallback)
        if len(trainer.train_dataset) != len(rows):
            raise InputError(f"TRL dropped {len(rows) - len(trainer.train_dataset)} rows.")
        return trainer

    def margin(self, rows: Sequence[dict[str, str]]) -> float:
        """The mean gap in log-probability per token between chosen and rejected."""

        def likelihood(prompt: str, reply: str) -> float:
            ids = self.tokenizer(prompt + reply, return_tensors="pt").input_ids.to(
                self.model.device
            )
            labels = ids.clone()
            labels[:, : self.count(prompt)] = -100
            return -float(self.model(ids, labels=labels).loss)

        self.model.eval()
        with torch.no_grad():
            gaps = [
                likelihood(row["prompt"], row["chosen"])
                - likelihood(row["prompt"], row["rejected"])
                for row in rows[:_MARGIN_SAMPLE]
            ]
        return sum(gaps) / len(gaps)

    def save(self, report: dict[str, Any], pairs: Sequence[Pair] = ()) -> None:
        """Each file appears whole, and the config, which marks an adapter, appears last."""
        staging = self.out / ".staging"
        self.model.peft_config["default"].base_model_name_or_path = self.name
        self.model.to(torch.bfloat16).save_pretrained(staging, selected_adapters=["default"])
        config = json.loads((staging / "adapter_config.json").read_text())
        if pairs:
            with replacing(self.out / PAIRS_FILE, private=True) as file:
                file.writelines(json.dumps(asdict(pair)) + "\n" for pair in pairs)
        os.replace(staging / "adapter_model.safetensors", self.out / "adapter_model.safetensors")
        write_json(self.out / "training.json", report)
        write_json(self.out / "adapter_config.json", config)
        shutil.rmtree(staging)


def warm_up(examples: Sequence[tuple[Chat, str]], recipe: GuardRecipe, out: Path) -> None:
    """Teach a new adapter the format, from chats and the replies that they should get."""
    session = _Session(recipe, None, out)
    rows = [{"prompt": session.format.render(chat), "completion": text} for chat, text in examples]
    session.train(SFTTrainer, SFTConfig, rows, warmup_steps=5).train()
    session.save({"objective": "sft", "rows": len(rows)})


def train_guard(
    pairs: Sequence[Pair],
    recipe: GuardRecipe,
    out: Path,
    *,
    start: Path | None = None,
    policy: Policy | None = None,
) -> dict[str, Any]:
    """Train on the pairs and a share of `start`'s older ones, and write a PEFT adapter to `out`."""
    if not pairs:
        raise InputError("There are no preference pairs to train on.")
    session = _Session(recipe, start, out)
    new = {pair.id for pair in pairs}
    older = [pair for pair in trained_pairs(start) if pair.id not in new]
    count = min(len(older), round(recipe.replay * len(pairs) + 0.49))
    rows = [
        {
            "prompt": session.format.render(served_chat(pair.request, policy or Policy())),
            "chosen": pair.chosen,
            "rejected": pair.rejected,
        }
        for pair in [*pairs, *random.Random(recipe.seed).sample(older, count)]
    ]
    kinds = (ORPOTrainer, ORPOConfig) if recipe.objective == "orpo" else (DPOTrainer, DPOConfig)
    trainer = session.train(*kinds, rows, beta=recipe.beta, remove_unused_columns=False)
    before = session.margin(rows)
    trainer.train()
    report = {
        "objective": recipe.objective,
        "pairs": len(pairs),
        "replayed": count,
        "steps": trainer.state.global_step,
        "processes": trainer.args.world_size,
        "margin_before": before,
        "margin_after": session.margin(rows),
    }
    if trainer.is_world_process_zero():
        session.save(report, [*older, *pairs])
    return report


def trained_pairs(adapter: Path | None) -> list[Pair]:
    return read_pairs(adapter / PAIRS_FILE) if adapter and (adapter / PAIRS_FILE).exists() else []
