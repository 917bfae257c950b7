"""Linear heads over a view's vector and its hashed word pairs, and their folder format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from evodefense.detectors.encoder import Floats
from evodefense.detectors.views import Tokens
from evodefense.errors import ConfigError
from evodefense.files import write_json

FORMAT = 1
BUCKETS = 1 << 17


def buckets(view: Tokens) -> NDArray[np.int64]:
    """The distinct hash buckets of a view's tokens and token pairs."""
    tokens = np.array(view, np.int64)
    grams = np.concatenate([tokens, (tokens[:-1] + 1) * 1_000_003 + tokens[1:]])
    return np.unique(grams % 2_147_483_647 * 48_271 % 2_147_483_647 % BUCKETS)


def sigmoid(logit: Any) -> Any:
    return 1 / (1 + np.exp(-np.clip(logit, -30, 30)))


@dataclass(frozen=True)
class Head:
    """`weights` holds the word buckets' weights, then the vector's, then the bias."""

    weights: Floats

    def __call__(self, views: Sequence[Tokens], vectors: Floats) -> Floats:
        """A logit for each view."""
        found = (self.weights[buckets(view)] for view in views)
        lexical = np.array([hits.sum() / np.sqrt(max(len(hits), 1)) for hits in found], np.float32)
        return np.asarray(lexical + vectors @ self.weights[BUCKETS:-1] + self.weights[-1])


def save_detector(
    folder: Path, kind: str, config: Mapping[str, Any], arrays: Mapping[str, Floats]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file({k: v.astype(np.float16) for k, v in arrays.items()}, folder / "heads.safetensors")
    write_json(folder / "detector.json", {"format": FORMAT, "kind": kind, **config})


def load_detector(folder: Path, kind: str) -> tuple[dict[str, Any], dict[str, Floats]]:
    if not (folder / "detector.json").is_file():
        raise ConfigError(f"{folder} holds no {kind}. `evodefense train {kind}` writes one.")
    config = json.loads((folder / "detector.json").read_text())
    if (config["format"], config["kind"]) != (FORMAT, kind):
        raise ConfigError(
            f"{folder} holds a {config['kind']} of format {config['format']}; "
            f"this needs a {kind} of format {FORMAT}."
        )
    arrays = load_file(folder / "heads.safetensors")
    return config, {name: array.astype(np.float32) for name, array in arrays.items()}
