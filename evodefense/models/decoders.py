"""Forward passes of a causal language model over a batch of sequences of unequal length."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evodefense.onnx_runtime import cores, open_session


class Decoder(ABC):
    """`cache` has the shape (2 × layers, rows, heads, positions, head size); a row a sequence."""

    cache: Any

    def __init__(self, layers: int, heads: int, width: int, context: int) -> None:
        self._shape, self.context = (2 * layers, heads, width), context
        self.release()

    @abstractmethod
    def _zeros(self, shape: tuple[int, ...]) -> Any: ...

    @abstractmethod
    def forward(self, row: int, tokens: list[list[int]], past: list[int]) -> NDArray[np.float32]:
        """Feed `tokens[i]` to row `row + i`, which holds `past[i]` tokens; give the next logits."""

    def release(self) -> None:
        self.cache = self._new(0, 0)

    def _new(self, rows: int, positions: int) -> Any:
        layers, heads, width = self._shape
        return self._zeros((layers, rows, heads, positions, width))

    def reserve(self, rows: int, positions: int, used: list[int]) -> None:
        """Make room, keeping the `used[i]` positions of each row i."""
        old = self.cache
        if rows > old.shape[1] or positions > old.shape[3]:
            rows = max(1 << (rows - 1).bit_length(), old.shape[1])
            self.cache = self._new(rows, max(positions + -positions % 256, old.shape[3]))
            for row, length in enumerate(used):
                self.cache[:, row, :, :length] = old[:, row, :, :length]

    def snapshot(self, row: int, length: int) -> Any:
        return self.cache[:, row, :, :length] + 0

    def restore(self, row: int, snapshot: Any) -> None:
        self.cache[:, row, :, : snapshot.shape[2]] = snapshot


class OnnxDecoder(Decoder):
    """The CPU engine: int8 weights on ONNX Runtime, which writes into the cache in place."""

    def __init__(self, folder: Path) -> None:
        model = json.loads((folder / "genai_config.json").read_text())["model"]
        shape = model["decoder"]
        layers = shape["num_hidden_layers"]
        self._session = open_session(folder / "model.onnx", threads=cores())
        self._names = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
        self._bound: tuple[Any, Any] = (None, None)
        super().__init__(
            layers, shape["num_key_value_heads"], shape["head_size"], model["context_length"]
        )

    def _zeros(self, shape: tuple[int, ...]) -> Any:
        return np.zeros(shape, np.float32)

    def _binding(self, row: int, rows: int) -> Any:
        key = (self.cache.ctypes.data, self.cache.shape, row, rows)
        if self._bound[0] != key:
            binding = self._session.io_binding()
            for name, layer in zip(self._names, self.cache[:, row : row + rows], strict=True):
                place = ("cpu", 0, np.float32, layer.shape, layer.ctypes.data)
                binding.bind_input(f"past_key_values.{name}", *place)
                binding.bind_output(f"present.{name}", *place)
            self._bound = key, binding
        return self._bound[1]

    def forward(self, row: int, tokens: list[list[int]], past: list[int]) -> NDArray[np.float32]:
        ids = np.array(tokens, np.int64)
        totals = np.array(past) + ids.shape[1]
        mask = (np.arange(totals.max()) < totals[:, None]).astype(np.int64)
        binding = self._binding(row, len(tokens))
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", mask)
        binding.bind_output("logits")
        self._session.run_with_iobinding(binding)
        return np.array(binding.get_outputs()[-1].numpy()[:, -1])


class TorchDecoder(Decoder):
    """The GPU engine: the model as transformers loads it, attending over our cache."""

    def __init__(self, model: Any) -> None:
        import torch

        self._torch, self._model = torch, model.eval()
        config = model.config
        width = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        heads, context = config.num_key_value_heads, config.max_position_embeddings
        super().__init__(config.num_hidden_layers, heads, width, context)

    def _zeros(self, shape: tuple[int, ...]) -> Any:
        return self._torch.zeros(shape, dtype=self._model.dtype, device=self._model.device)

    def forward(self, row: int, tokens: list[list[int]], past: list[int]) -> NDArray[np.float32]:
        torch, device = self._torch, self._model.device
        ids = torch.tensor(tokens, device=device)
        self._rows = torch.arange(row, row + len(tokens), device=device)[:, None]
        self._places = torch.tensor([range(n, n + ids.shape[1]) for n in past], device=device)
        self._length = max(past) + ids.shape[1]
        visible = torch.arange(self._length, device=device) <= self._places[:, None, :, None]
        with torch.no_grad():
            logits = self._model(
                ids,
                position_ids=self._places,
                attention_mask=visible,
                cache=self,
                logits_to_keep=1,
            ).logits
        return np.array(logits[:, -1].float().cpu().numpy())

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Called by each attention layer, as on a transformers cache."""
        pair = self.cache[2 * layer : 2 * layer + 2]
        for store, new in zip(pair, (keys, values), strict=True):
            store[self._rows, :, self._places] = new.transpose(1, 2)
        return tuple(pair[:, self._rows[:, 0], :, : self._length])
