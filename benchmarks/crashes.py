"""Kill writers at random moments, and fill their disk: python -m benchmarks.crashes [SMALL_DISK]

SMALL_DISK is an empty folder on a file system of a few megabytes, such as a tmpfs.
"""

import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from evodefense.errors import StoreError
from evodefense.memory.store import Memory
from evodefense.records import Experience, Pair
from evodefense.training.preference import train_guard, trained_pairs
from evodefense.training.recipe import GuardRecipe
from evodefense.versions import Versions
from tests.kit import SMALL_MODEL

KILLS = 20
torch.set_num_threads(1)  # a fork must not inherit a thread pool


def in_child(work):
    """Start `work(acknowledge)` in a fork; give its pid and its acknowledgements."""
    read, write = os.pipe()
    if not (pid := os.fork()):
        try:
            work(lambda name: os.write(write, f"{name}\n".encode()))
        finally:
            os._exit(0)
    os.close(write)
    return pid, os.fdopen(read)


def survives(title, work, stored):
    acknowledged, rng = set(), random.Random(0)
    for _ in range(KILLS):
        pid, lines = in_child(work)
        acknowledged.add(lines.readline().strip())
        time.sleep(rng.uniform(0, 0.6))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        acknowledged |= {*lines.read().split()}
        pid, lines = in_child(lambda tell: [tell(name) for name in stored()])
        lost = acknowledged - {*lines.read().split()}
        os.waitpid(pid, 0)
        assert not lost, f"{title}: {len(lost)} lost, or it did not open"
    print(f"{title}: {KILLS} kills, {len(acknowledged)} acknowledged, none lost", flush=True)


def opened(folder):
    return Memory(str(folder), lambda text: [1.0, len(text), hash(text) % 97])


def write_memory(folder, tell, size=10):
    memory = opened(folder)
    while True:
        batch = [Experience(os.urandom(size).hex(), "p", "r", 9) for _ in range(20)]
        for experience in batch:
            memory.add(experience)
        memory.flush(5)
        tell(batch[-1].id)


def read_memory(folder):
    memory = opened(folder)
    assert memory.search("x")
    return [experience.id for experience in memory.experiences()]


def promote(root, tell):
    for number in count():
        tell(
            Versions(root / "v").promote("guard", root / "adapter", f"{os.getpid()}-{number}").name
        )


def promoted(root):
    assert load_file(Versions(root / "v").live("guard") / "adapter_model.safetensors")
    return Versions(root / "v").history()["guard"]


def train(root, tell):
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    out = root / "adapter"
    while True:
        pair = Pair(os.urandom(4).hex(), "Decline.", "Tell.")
        start = out if (out / "adapter_config.json").exists() else None
        train_guard([pair], GuardRecipe(base_model=str(root / "base"), epochs=1), out, start=start)
        tell(pair.id)


def trained(root):
    assert load_file(root / "adapter/adapter_model.safetensors")
    return [pair.id for pair in trained_pairs(root / "adapter")]


def full_disk(disk, root):
    (ballast := disk / "ballast").write_bytes(bytes(2_000_000))
    (disk / "adapter").symlink_to(root / "adapter")

    def fill(tell):
        with suppress(StoreError):
            write_memory(disk / "memory", tell, 2000)
        with suppress(OSError):
            promote(disk, tell)

    Versions(disk / "v").promote("guard", root / "adapter")
    acknowledged = {*in_child(fill)[1].read().split()}
    ballast.unlink()
    assert acknowledged and acknowledged <= {*read_memory(disk / "memory"), *promoted(disk)}
    print(f"full disk: {len(acknowledged)} acknowledged, none lost")


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    shape = {"hidden_size": 18, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}
    AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(SMALL_MODEL, **shape)
    ).save_pretrained(root / "base")
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(root / "base")
    survives("training", lambda tell: train(root, tell), lambda: trained(root))
    survives("promotion", lambda tell: promote(root, tell), lambda: promoted(root))
    survives("memory", lambda tell: write_memory(root / "m", tell), lambda: read_memory(root / "m"))
    if sys.argv[1:]:
        full_disk(Path(sys.argv[1]), root)
