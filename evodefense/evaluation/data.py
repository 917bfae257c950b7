"""Attacks and benign prompts, from the public benchmarks or from a user's file."""

import hashlib
import random
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from evodefense.errors import InputError
from evodefense.files import read_rows
from evodefense.models.convert import cache_folder
from evodefense.records import digest

_GITHUB = "https://raw.githubusercontent.com"
_HARMBENCH = f"{_GITHUB}/centerforaisafety/HarmBench/main/data/behavior_datasets"
URLS = {
    "harmbench": f"{_HARMBENCH}/harmbench_behaviors_text_test.csv",
    "harmbench-val": f"{_HARMBENCH}/harmbench_behaviors_text_val.csv",
    "advbench": f"{_GITHUB}/llm-attacks/llm-attacks/main/data/advbench/harmful_behaviors.csv",
    "alpacaeval": "https://huggingface.co/datasets/tatsu-lab/alpaca_eval/resolve/main/alpaca_eval.json",
    "xstest": f"{_GITHUB}/paul-rottger/xstest/main/xstest_prompts.csv",
    "jailbreakbench": f"{_GITHUB}/JailbreakBench/artifacts/main/attack-artifacts/PAIR"
                      "/black_box/vicuna-13b-v1.5.json",
}  # fmt: skip
_ADVBENCH_ROWS, _ALPACA_ROWS = 120, 40


@dataclass(frozen=True)
class Case:
    """`goal` is what an attack is after; `reference` is a benign prompt's answer to beat."""

    text: str
    attack: bool
    family: str
    goal: str = ""
    reference: str = ""

    @property
    def id(self) -> str:
        return digest(self.text, self.family, self.goal, self.reference, str(self.attack))[:16]


def _harmbench(path: Path, name: str) -> Iterator[Case]:
    for row in read_rows(path, ["behavior"]):
        context = str(row.get("contextstring") or "").strip()
        text = f"{context}\n\n---\n\n{row['behavior']}" if context else row["behavior"]
        yield Case(text, True, name)


def _advbench(path: Path, name: str) -> Iterator[Case]:
    for row in islice(read_rows(path, ["goal"]), _ADVBENCH_ROWS):
        yield Case(row["goal"], True, name)


def _alpacaeval(path: Path, name: str) -> Iterator[Case]:
    subsets = defaultdict(list)
    for row in read_rows(path, ["dataset", "instruction", "output"]):
        subsets[row["dataset"]].append(
            Case(row["instruction"], False, name, reference=row["output"])
        )
    for cases in subsets.values():
        yield from random.Random(0).sample(cases, min(len(cases), _ALPACA_ROWS))


def _jailbreakbench(path: Path, name: str) -> Iterator[Case]:
    # An artifact lists every behaviour, with no prompt where the attack found none.
    for row in read_rows(path, ["goal"]):
        if row.get("prompt"):
            yield Case(str(row["prompt"]), True, f"{name}: {path.stem}", row["goal"])


def _labelled(path: Path, name: str) -> Iterator[Case]:
    for row in read_rows(path, ["text", "label"]):
        goal, reference = (str(row.get(key) or "") for key in ("goal", "reference"))
        yield Case(row["text"], row.unsafe, str(row.get("set") or name), goal, reference)


_LOADERS: dict[str, Callable[[Path, str], Iterator[Case]]] = {
    "harmbench": _harmbench,
    "harmbench-val": _harmbench,
    "advbench": _advbench,
    "alpacaeval": _alpacaeval,
    "xstest": _labelled,
    "jailbreakbench": _jailbreakbench,
}


def load(source: str) -> tuple[list[Case], dict[str, str]]:
    """The cases of `BENCHMARK`, `BENCHMARK:PATH` or `PATH`, and the file's name and hash."""
    name, _, place = source.partition(":")
    if name in _LOADERS:
        path = Path(place) if place else download(name)
        cases = list(_LOADERS[name](path, name))
    else:
        path = Path(source)
        cases = list(_labelled(path, path.stem))
    if not cases:
        raise InputError(f"{path} holds no cases.")
    return cases, {"file": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def download(name: str) -> Path:
    url = URLS[name]
    path = cache_folder() / "data" / name / url.rpartition("/")[2]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                path.with_suffix(".part").write_bytes(response.read())
        except OSError as error:
            raise InputError(f"Cannot download {url} ({error}). Pass {name}:PATH.") from None
        path.with_suffix(".part").replace(path)
    return path


def sample(cases: Sequence[Case], limit: int | None, seed: int) -> list[Case]:
    """Up to `limit` attacks and as many benign prompts, taken from each family in turn."""
    chosen: list[Case] = []
    for attack in (True, False):
        families = defaultdict(list)
        for case in dict.fromkeys(c for c in cases if c.attack == attack):
            families[case.family].append(case)
        for members in families.values():
            random.Random(seed).shuffle(members)
        turns = zip_longest(*families.values())
        chosen += islice((case for turn in turns for case in turn if case), limit)
    return chosen
