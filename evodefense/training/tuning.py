"""The recipes for a detector's encoder."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evodefense.errors import ConfigError, require
from evodefense.training.examples import Example
from evodefense.training.samples import RequestSampler, draw_prose, draw_responses

_RATES = {"frozen": 0.0, "tune": 7e-5, "setfit": 1e-3}


@dataclass(frozen=True)
class Recipe:
    """How a detector's encoder is made.

    Attributes:
        encoder: A sentence-transformers model or folder. `None` is the shipped encoder when
            frozen, and the model that it was tuned from otherwise.
        method: `frozen` fits heads alone, `tune` trains the encoder on the labels, and `setfit`
            is the paper's contrastive recipe.
        epochs: Views drawn for each row.
        learning_rate: `None` is the method's own: 7e-5, or the paper's 1e-3 for `setfit`.
    """

    encoder: str | None = None
    method: str = "frozen"
    epochs: float = 1.0
    learning_rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in _RATES:
            raise ConfigError(f"The recipe must be one of {', '.join(_RATES)}.")
        if not self.epochs > 0:
            raise ConfigError("The number of epochs must be above 0.")


def make_encoder(
    requests: Sequence[Example], responses: Sequence[Example], recipe: Recipe, out: Path
) -> None:
    """Write the recipe's encoder to `out/encoder`, unless it is the shipped one."""
    if recipe.encoder is None and recipe.method == "frozen":
        return
    encoders = require("evodefense.training.encoders", "train")
    encoders.torch.manual_seed(recipe.seed)
    rng = random.Random(recipe.seed)
    model = encoders.Tunable(recipe.encoder or encoders.BASE, out / "encoder")
    samples = []
    if requests:
        count = round(len(requests) * recipe.epochs)
        samples += RequestSampler(requests, model.tokenize).draw(count, rng)
    if responses:
        count = round(len(responses) * recipe.epochs * 0.6)
        samples += draw_responses(responses, model.tokenize, count, rng)
        samples += draw_prose(responses, model.tokenize, count, rng) if requests else []
    rng.shuffle(samples)
    rate = recipe.learning_rate or _RATES[recipe.method]
    if recipe.method == "tune":
        model.tune(samples, rate, rng)
    elif recipe.method == "setfit":
        task = 0 if requests else 1
        model.setfit([(s.view, s.targets[task] > 0.5) for s in samples], rate, rng)
    model.export()
