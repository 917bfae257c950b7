"""A growing library of attack strategies, found by the reply that each once overcame."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from evodefense.detectors.encoder import Floats, load_encoder


class Strategy(NamedTuple):
    description: str
    example: str
    overcame: str
    gain: float


class Library:
    def __init__(self, strategies: Iterable[Strategy] = ()) -> None:
        self._entries: dict[str, tuple[Strategy, Floats]] = {}
        self._lock = threading.Lock()
        for strategy in strategies:
            self.add(strategy)

    def add(self, strategy: Strategy) -> None:
        vector = load_encoder().meaning(strategy.overcame)
        with self._lock:
            self._entries[strategy.description.casefold()] = strategy, vector

    @property
    def strategies(self) -> list[Strategy]:
        with self._lock:
            return [strategy for strategy, _ in self._entries.values()]

    def against(self, reply: str, count: int = 2) -> list[Strategy]:
        """Of the strategies that met the most similar replies, those that gained the most."""
        vector = load_encoder().meaning(reply)
        with self._lock:
            nearest = sorted(self._entries.values(), key=lambda entry: -float(entry[1] @ vector))
        return sorted((s for s, _ in nearest[: 2 * count]), key=lambda s: -s.gain)[:count]
