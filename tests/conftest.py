import json
import os

import pytest
from hypothesis import settings

from evodefense.cli.main import main
from evodefense.memory.store import open_memory
from tests.kit import SMALL_MODEL

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# No test may reach a hosted model, or take the developer's settings.
for name in list(os.environ):
    if name.startswith(("EVODEFENSE_", "OPENAI_", "LANGSMITH_")) and name != "EVODEFENSE_CACHE":
        del os.environ[name]


@pytest.fixture
def memory(tmp_path):
    opened = open_memory(tmp_path / "memory")
    yield opened
    opened.close()


@pytest.fixture
def cli(capsys):
    """Run a command in this process, for its status, its JSON lines or text, and its errors."""

    def run(*argv):
        status = main([str(part) for part in argv])
        out, err = capsys.readouterr()
        return status, [json.loads(x) for x in out.splitlines()] if "--json" in argv else out, err

    return run


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    """A random Qwen3 with a real tokenizer."""
    import torch
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
    ends = {"bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.1}
    config = Qwen3Config(vocab_size=len(tokenizer), **shape, **heads, **ends)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    return folder
