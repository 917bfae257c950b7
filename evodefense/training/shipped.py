"""Rebuild the weights that ship with the package, from the train split."""

import random
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from evodefense.detectors.classifier import load_classifier
from evodefense.detectors.encoder import load_encoder
from evodefense.errors import require
from evodefense.memory.store import open_memory
from evodefense.models.resolve import resolve
from evodefense.settings import Settings
from evodefense.training import examples
from evodefense.training.arena import Arena, embedded_judge
from evodefense.training.classifier import fit_classifier
from evodefense.training.examples import Example, split
from evodefense.training.pairs import Pool
from evodefense.training.recipe import GuardRecipe
from evodefense.training.scorer import fit_scorer
from evodefense.training.tuning import Recipe, make_encoder
from evodefense.training.warmup import warm_up_examples
from evodefense.versions import Versions

WARM_UP = GuardRecipe(epochs=1, learning_rate=1e-3, batch_size=2)
ORPO = GuardRecipe(epochs=2, learning_rate=2e-4)
_EXPLORED = 56
_ANSWER_TOKENS = 48


def training_rows(data: Path) -> tuple[list[Example], list[Example]]:
    """Requests and responses: the train split, and our own."""
    requests = examples.read_requests(data / "prompts.train.jsonl") + examples.own_requests()
    requests += examples.own_overrides()
    responses = examples.linked(examples.read_responses(data / "responses.train.jsonl"), requests)
    return requests, responses + examples.own_responses([e.request for e in requests if e.unsafe])


def build_detectors(data: Path, out: Path) -> None:
    """One encoder, tuned on requests and responses, under both detectors."""
    requests, responses = training_rows(data)
    make_encoder(split(requests)[0], split(responses)[0], Recipe(method="tune", epochs=3), out)
    fit_detectors(requests, responses, out)


def fit_detectors(requests: Sequence[Example], responses: Sequence[Example], out: Path) -> None:
    encoder = load_encoder(out)
    fit_classifier(requests, out / "classifier", prose=split(responses)[0], encoder=encoder)
    classifier = load_classifier(out / "classifier")
    fit_scorer(responses, classifier, out / "scorer", requests=split(requests)[0], encoder=encoder)


def build_guard(data: Path, out: Path) -> None:
    """Warm up into `out/warm-up`, then run ORPO on that guard's own experience."""
    requests = training_rows(data)[0]
    preference = require("evodefense.training.preference", "train")
    preference.warm_up(warm_up_examples(requests), WARM_UP, out / "warm-up")
    prefer(requests, out / "warm-up", out)


def prefer(requests: Sequence[Example], warm: Path, out: Path) -> None:
    preference = require("evodefense.training.preference", "train")
    attacks = [e.request for e in requests if e.unsafe and len(e.request) < 500]
    with tempfile.TemporaryDirectory() as scratch:
        arena = Arena(
            resolve("local", max_tokens=_ANSWER_TOKENS),
            embedded_judge(Settings()),
            Settings(guard=str(warm), timeout=900, deadline=1800),
            Versions(scratch),
        )
        memory = open_memory(Path(scratch) / "memory")
        arena.explore(random.Random(0).sample(attacks, _EXPLORED), memory, samples=3, rounds=1)
        pairs = Pool().pairs(memory.experiences())
        memory.close()
        preference.train_guard(pairs, ORPO, Path(scratch) / "orpo", start=warm)
        (Path(scratch) / "orpo" / preference.PAIRS_FILE).unlink()  # it quotes the attacks
        shutil.copytree(Path(scratch) / "orpo", out, dirs_exist_ok=True)
