"""A sentence encoder in int8 ONNX, with its word table left on disk."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evodefense.caching import Recent, load_once
from evodefense.detectors.text import normalise
from evodefense.detectors.views import Tokens, windows
from evodefense.errors import ConfigError
from evodefense.onnx_runtime import cores, open_session

Floats = NDArray[np.float32]

WEIGHTS = Path(__file__).parent / "weights"
SENTENCEPIECE = "sentencepiece.bpe.model"
_SIMILARITY_WINDOWS = 8
_TURN = 32


class WordTable:
    """Rows of a float32 safetensors matrix, read on demand: a mapping would count as memory."""

    def __init__(self, path: Path, tensor: str) -> None:
        self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()
        size = int.from_bytes(self._file.read(8), "little")
        entry = json.loads(self._file.read(size))[tensor]
        self._start = 8 + size + entry["data_offsets"][0]
        self.width: int = entry["shape"][1]

    def __getitem__(self, tokens: Sequence[int]) -> Floats:
        rows = np.empty((len(tokens), self.width), np.float32)
        with self._lock:
            for row, token in zip(rows, tokens, strict=True):
                self._file.seek(self._start + token * row.nbytes)
                self._file.readinto(row.data)
        return rows

    def __del__(self) -> None:
        self._file.close()


class Tokenizer:
    """Call it with a text for the token ids, without the special ones."""

    def __init__(self, path: Path) -> None:
        self._pieces: Any = None
        self._fast: Any = None
        if path.name == SENTENCEPIECE:
            # For XLM-R's 250,000 pieces this takes a fifth of the memory that `tokenizers` does.
            from sentencepiece import SentencePieceProcessor

            self._pieces = SentencePieceProcessor(model_file=str(path))
        else:
            import tokenizers

            self._fast = tokenizers.Tokenizer.from_file(str(path))
            self._fast.no_truncation()
            self._fast.no_padding()

    def __call__(self, text: str) -> Tokens:
        if self._pieces is not None:  # XLM-R's ids are shifted by one, and its unknown is 3
            return tuple(piece + 1 if piece else 3 for piece in self._pieces.encode(text))
        return tuple(self._fast.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Tokens) -> str:
        if self._pieces is not None:
            return str(self._pieces.decode([token - 1 for token in tokens if token > 3]))
        return str(self._fast.decode(list(tokens)))


class Encoder:
    """Embeds views one at a time, so that a result never depends on its neighbours in a batch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = json.loads((folder / "encoder.json").read_text())
        self._before, self._after = config["before"], config["after"]
        self.tokenize = Tokenizer(self._find(config, config["tokenizer"]))
        self._table = WordTable(self._find(config, "model.safetensors"), config["table"])
        # That fused operator takes four times as long as the two that it replaces.
        self._session = open_session(folder / "body.onnx", 1, without=["SkipLayerNormFusion"])
        self._pool = ThreadPoolExecutor(cores(), thread_name_prefix="evodefense-encoder")
        self._seen: Recent[Floats] = Recent(2048)

    def _find(self, config: dict[str, str], name: str) -> Path:
        if (self.folder / name).exists():
            return self.folder / name
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(config["base"], name, revision=config["revision"]))
        except Exception as error:
            raise ConfigError(f"Cannot download {name} of {config['base']}: {error}") from error

    def embed(self, views: Sequence[Tokens]) -> Floats:
        """One unit vector for each view."""
        if len(views) == 1:
            return self._embed(views[0])[None]
        # A few at a time, so that a long text does not hold up every other request.
        turns = (views[start : start + _TURN] for start in range(0, len(views), _TURN))
        return np.stack([vector for turn in turns for vector in self._pool.map(self._embed, turn)])

    def _embed(self, view: Tokens) -> Floats:
        if (vector := self._seen.get(view)) is not None:
            return vector
        words = self._table[[*self._before, *view, *self._after]]
        return self._seen.put(view, unit(self._session.run(None, {"words": words[None]})[0][0]))

    def bag(self, views: Sequence[Tokens]) -> Floats:
        """The mean word vector of each view: far cheaper than `embed`, and blind to order."""
        return np.stack([unit(self._table[list({*view} or {0})].mean(0)) for view in views])

    def meaning(self, text: str) -> Floats:
        """One vector for a whole text, to compare it with others. A long text is sampled evenly."""
        views = windows(self.tokenize(normalise(text)), overlap=0)
        # Not in the pool, which is closed by the time that memory is flushed at exit.
        chosen = views[:: -(-len(views) // _SIMILARITY_WINDOWS)]
        return unit(np.mean([self._embed(view) for view in chosen], axis=0))


def unit(vector: Floats) -> Floats:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-9), np.float32)


@load_once(4)
def _load(folder: Path) -> Encoder:
    return Encoder(folder)


def load_encoder(detector: Path | None = None) -> Encoder:
    """The encoder stored in a detector's folder, or else the shipped one."""
    own = detector is not None and (detector / "encoder").is_dir()
    return _load(((detector if own and detector else WEIGHTS) / "encoder").resolve())
