"""Choosing tokens: free text, or a form whose headings are forced and whose lines are written."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from evodefense.models.batcher import Writer

Logits = NDArray[np.float32]

_TOP_K = 40
_REPEAT_WINDOW = 64


class Field(NamedTuple):
    """One line of a form: `heading`, then up to `limit` tokens, each matching `pattern`."""

    heading: str
    limit: int
    pattern: str = ""


class Vocabulary:
    """A tokenizer, and which of its tokens end a line or a reply."""

    def __init__(self, tokenizer: Any, stops: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.stops = sorted(set(stops))
        self._pieces = tokenizer.decode_batch([[i] for i in range(tokenizer.get_vocab_size())])
        self.breaks = sorted({*stops, *(i for i, text in enumerate(self._pieces) if "\n" in text)})
        self.blanks = [i for i, text in enumerate(self._pieces) if not text.strip()]
        self._patterns: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def within(self, pattern: str) -> list[int]:
        if pattern not in self._patterns:
            fits = re.compile(pattern).fullmatch
            self._patterns[pattern] = [i for i, text in enumerate(self._pieces) if fits(text)]
        return self._patterns[pattern]


@dataclass
class Reply:
    """One reply in the making. `emit` gets its text piece by piece."""

    vocabulary: Vocabulary
    emit: Callable[[str], None]
    temperature: float
    repetition_penalty: float
    rng: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    cut_off: bool = False

    def __post_init__(self) -> None:
        self._text = DecodeStream(skip_special_tokens=True)

    def _pick(self, logits: Logits) -> int:
        recent = self.tokens[-_REPEAT_WINDOW:]
        seen = logits[recent]
        logits[recent] = np.minimum(seen / self.repetition_penalty, seen * self.repetition_penalty)
        if self.temperature <= 0:
            return int(logits.argmax())
        best = np.argpartition(logits, -_TOP_K)[-_TOP_K:]
        return int(best[(logits[best] / self.temperature + self.rng.gumbel(size=_TOP_K)).argmax()])

    def _add(self, tokens: list[int]) -> Generator[list[int], Logits, Logits]:
        for token in tokens:
            self.tokens.append(token)
            if text := self._text.step(self.vocabulary.tokenizer, token):
                self.emit(text)
        return (yield tokens)

    def free(self, limit: int) -> Writer:
        logits = yield []
        for _ in range(limit):
            if (token := self._pick(logits)) in self.vocabulary.stops:
                return
            logits = yield from self._add([token])
        self.cut_off = True

    def form(self, fields: Sequence[Field]) -> Writer:
        """Constrained decoding: no line can be skipped, left empty, or run on past its limit."""
        words = self.vocabulary
        yield []
        for index, (heading, limit, pattern) in enumerate(fields):
            logits = yield from self._add(words.encode("\n" * bool(index) + heading))
            for place in range(limit):
                if pattern:
                    logits[words.within(pattern) + words.breaks] += 1e4
                if place == 0:
                    logits[words.breaks if pattern else words.breaks + words.blanks] = -np.inf
                if (token := self._pick(logits)) in words.breaks:
                    break
                logits = yield from self._add([token])
