"""Bounded, thread-safe caches."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

V = TypeVar("V")
P = ParamSpec("P")


class Recent(Generic[V]):
    """Keeps the `size` most recently used entries."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, value: V) -> V:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return value


def load_once(size: int) -> Callable[[Callable[P, V]], Callable[P, V]]:
    """Like `lru_cache`, but threads that ask at the same time share one load."""

    def decorate(load: Callable[P, V]) -> Callable[P, V]:
        loaded: Recent[V] = Recent(size)
        lock = threading.RLock()

        @functools.wraps(load)
        def get(*args: P.args, **kwargs: P.kwargs) -> V:
            key = (args, tuple(kwargs.items()))
            if (value := loaded.get(key)) is not None:
                return value
            with lock:
                value = loaded.get(key)
                return loaded.put(key, load(*args, **kwargs)) if value is None else value

        return get

    return decorate
