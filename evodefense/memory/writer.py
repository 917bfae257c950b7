"""Writes in the background, in batches, so that no request waits for the disk."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

from evodefense.errors import StoreError

T = TypeVar("T")
log = logging.getLogger("evodefense")

MAX_PENDING = 10_000
_BATCH = 500
_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_UPKEEP_SECONDS = 3600


class Writer(Generic[T]):
    """An item stays in `pending` until it is written; a failed write is tried again."""

    def __init__(self, write: Callable[[list[T]], None], upkeep: Callable[[], None]) -> None:
        self._write, self._upkeep = write, upkeep
        self._items: deque[T] = deque()
        self._changed = threading.Condition()
        self._stopped = False
        self._upkeep_due = 0.0
        self._added = self._written = 0
        threading.Thread(target=self._run, name="evodefense-memory", daemon=True).start()

    def pending(self) -> list[T]:
        with self._changed:
            return list(self._items)

    def put(self, item: T) -> None:
        with self._changed:
            if self._stopped:
                raise StoreError("The memory is closed.")
            if len(self._items) >= MAX_PENDING:
                raise StoreError(f"{MAX_PENDING:,} writes are waiting already.")
            self._items.append(item)
            self._added += 1
            self._changed.notify_all()

    def flush(self, timeout: float) -> None:
        with self._changed:
            goal = self._added
            if not self._changed.wait_for(lambda: self._written >= goal, timeout):
                raise StoreError(f"{goal - self._written} experiences could not be written yet.")

    def schedule_upkeep(self) -> None:
        with self._changed:
            self._upkeep_due = 0.0
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        while not self._stopped:
            try:
                if time.monotonic() >= self._upkeep_due:
                    self._upkeep_due = time.monotonic() + _UPKEEP_SECONDS
                    self._upkeep()
                self._write_batch()
            except Exception as error:
                log.warning("Writing to memory failed (%s); retrying.", type(error).__name__)
                time.sleep(_RETRY_SECONDS)

    def _write_batch(self) -> None:
        with self._changed:
            if not self._items:
                if self._upkeep_due and not self._stopped:
                    self._changed.wait(_UPKEEP_SECONDS)
                return
        if len(self._items) < _BATCH:
            time.sleep(_GATHER_SECONDS)
        with self._changed:
            batch = list(islice(self._items, _BATCH))
        self._write(batch)
        with self._changed:
            for _ in batch:
                self._items.popleft()
            self._written += len(batch)
            self._changed.notify_all()
