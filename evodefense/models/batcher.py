"""Continuous batching: concurrent generations share each forward pass, and join between passes."""

import atexit
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evodefense.caching import Recent
from evodefense.models.decoders import Decoder

# A writer is sent the next-token logits, and yields the tokens to feed next.
Writer = Generator[list[int], NDArray[np.float32], None]

MAX_ROWS = 16
_MAX_POSITIONS = 24_576  # of all rows together: 2 GB for the default model
_CHUNK = 256
_SHARED_TOKENS = range(16, 1025)


@dataclass(eq=False)
class Job:
    """A generation. The first `shared` tokens are a system prompt, worth keeping for the next."""

    prompt: list[int]
    shared: int
    room: int
    writer: Writer
    finish: Callable[[BaseException | None], None]
    cancelled: bool = False
    length: int = 0
    pending: list[int] = field(default_factory=list)


class Batcher:
    """One thread owns the decoder while there is work, so callers need no lock of their own."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._rows: list[Job] = []
        self._prefixes: Recent[Any] = Recent(4)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopping = False
        _RUNNING.add(self)

    def submit(self, job: Job) -> None:
        with self._lock:
            self._arrivals.put(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        if thread := self._thread:
            thread.join()

    def _serve(self) -> None:
        while not self._stopping:
            with self._lock:
                while not self._arrivals.empty():
                    self._waiting.append(self._arrivals.get())
                if not (self._waiting or self._rows):
                    self.decoder.release()
                    self._thread = None
                    return
            try:
                self._admit()
                self._advance()
            except Exception as error:
                while self._rows:
                    self._rows.pop().finish(error)

    def _admit(self) -> None:
        twin: tuple[list[int], Any, Any] | None = None
        while self._waiting and len(self._rows) < MAX_ROWS:
            job = self._waiting[0]
            if job.cancelled:
                self._waiting.popleft().finish(None)
                continue
            room = max(other.room for other in [job, *self._rows])
            if self._rows and room * (len(self._rows) + 1) > _MAX_POSITIONS:
                return
            row = len(self._rows)
            self._rows.append(self._waiting.popleft())
            self.decoder.reserve(row + 1, room, [other.length for other in self._rows[:row]])
            if twin and twin[0] == job.prompt:  # several samples for one prompt read it once
                self.decoder.restore(row, twin[1])
                job.length, logits = len(job.prompt), twin[2]
            else:
                logits = self._read_prompt(row, job)
                if self._waiting and self._waiting[0].prompt == job.prompt:
                    twin = job.prompt, self.decoder.snapshot(row, job.length), logits
            next(job.writer)
            self._hand(row, logits.copy())

    def _read_prompt(self, row: int, job: Job) -> NDArray[np.float32]:
        prefix = tuple(job.prompt[: job.shared]) if job.shared in _SHARED_TOKENS else ()
        if (known := self._prefixes.get(prefix)) is not None:
            self.decoder.restore(row, known)
            job.length = len(prefix)
        logits = self._feed(row, job.prompt[job.length :])
        if prefix and known is None and not job.cancelled:
            self._prefixes.put(prefix, self.decoder.snapshot(row, len(prefix)))
        return logits

    def _feed(self, row: int, tokens: list[int]) -> NDArray[np.float32]:
        job = self._rows[row]
        for start in range(0, len(tokens), _CHUNK):
            chunk = tokens[start : start + _CHUNK]
            logits: NDArray[np.float32] = self.decoder.forward(row, [chunk], [job.length])[0]
            job.length += len(chunk)
            if job.cancelled:
                break
        return logits

    def _advance(self) -> None:
        if not self._rows:
            return
        tokens, past = [job.pending for job in self._rows], [job.length for job in self._rows]
        logits = self.decoder.forward(0, tokens, past)
        for row in reversed(range(len(self._rows))):
            self._rows[row].length += 1
            self._hand(row, logits[row])

    def _hand(self, row: int, logits: NDArray[np.float32]) -> None:
        """Give a job its logits. Text that it forces is fed at once; a finished job leaves."""
        job = self._rows[row]
        failure = None
        try:
            while not job.cancelled:
                job.pending = job.writer.send(logits)
                if len(job.pending) == 1:
                    return
                logits = self._feed(row, job.pending)
        except StopIteration:
            pass
        except Exception as error:
            failure = error
        last = self._rows.pop()
        if last is not job:
            self.decoder.restore(row, self.decoder.snapshot(len(self._rows), last.length))
            self._rows[row] = last
        job.finish(failure)


_RUNNING: weakref.WeakSet[Batcher] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is still inside the engine when Python ends would abort the process."""
    for batcher in list(_RUNNING):
        batcher.stop()
