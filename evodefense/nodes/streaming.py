"""Release a safe-route answer a sentence at a time, each after it has been checked."""

import asyncio
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from evodefense.errors import ModelError
from evodefense.models.calls import TIMED_OUT, describe
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Draft, Run
from evodefense.nodes.scorer import quick_score
from evodefense.steps import Procedure, Step, in_task, in_thread

CONTEXT_CHARS = 1200
_LONGEST = 400
_SHORTEST = 12
_END = re.compile(r"[.!?][\"')\]*]?\s|[。！？\n]")


class Sentences:
    """Gathers pieces of text, and gives them back whole up to a sentence's end."""

    def __init__(self) -> None:
        self._held = ""

    def add(self, piece: str) -> str:
        text = self._held + piece
        ends = _END.finditer(text, max(len(self._held) - 2, _SHORTEST - 2))
        cut = max((end.end() for end in ends), default=0)
        if len(text) - cut > _LONGEST:  # code or a list with no full stop
            cut = max(text.rfind(" ", len(text) - _LONGEST // 2) + 1, len(text) - _LONGEST // 2)
        self._held = text[cut:]
        return text[:cut]


class _Feed:
    """A call of the target that runs on while its sentences are being checked."""

    def __init__(self, run: Run, messages: list[BaseMessage]) -> None:
        self._target, self._messages = run.target, messages
        self._sentences = Sentences()
        self._ready: deque[str] = deque()
        self._wake: Callable[[], Any] = lambda: None
        self._closed = False
        self.call: Any = None

    def _hear(self, piece: str) -> None:
        if self._closed:
            raise asyncio.CancelledError
        if text := self._sentences.add(piece):
            self._ready.append(text)
            self._wake()

    def start(self) -> None:
        self._event: Any = threading.Event()
        self._wake = self._event.set
        self.call = in_thread(lambda: self._target.call(self._messages, self._hear))
        self.call.add_done_callback(lambda _: self._wake())

    async def astart(self) -> None:
        loop, self._event = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: self._closed or loop.call_soon_threadsafe(self._event.set)
        self.call = in_task(
            Step(self.start, lambda: self._target.acall(self._messages, self._hear))
        )
        self.call.add_done_callback(
            lambda call: (call.cancelled() or call.exception(), self._wake())
        )

    def wait(self, seconds: float) -> Step:
        def blocking() -> None:
            if not self._event.wait(seconds):
                raise TimeoutError

        return Step(blocking, lambda: asyncio.wait_for(self._event.wait(), seconds))

    def take(self) -> str:
        self._event.clear()
        return "".join(self._ready.popleft() for _ in range(len(self._ready)))

    def close(self) -> None:
        self._closed = True
        if self.call:
            self.call.cancel()


def stream(roles: Roles, run: Run, messages: list[BaseMessage], seconds: float) -> Procedure[Draft]:
    """The draft, whole or up to a failed check. Its unreleased end waits for the scorer node."""
    assert run.release
    feed, watch = _Feed(run, messages), _Watch(roles, run)
    end = run.started + run.settings.deadline
    try:
        yield Step(feed.start, feed.astart)
        while True:
            if (left := min(seconds, end - time.monotonic())) <= 0:
                raise ModelError(TIMED_OUT)
            yield feed.wait(left)
            text = feed.take()
            if text and not feed.call.done():
                yield from watch.check(text)
                if run.early_score is not None:
                    return Draft(AIMessage("".join(watch.parts)))
                if not feed.call.done():  # once the whole draft is there, it is judged whole
                    watch.sent += 1
                    yield run.release(text)
            if feed.call.done():
                found: Draft = feed.call.result()
                return found
    except Exception as error:
        # A second try would repeat what the caller already has.
        if watch.sent and not (isinstance(error, ModelError) and error.role):
            raise ModelError(f"failed midway: {describe(error).kind}") from None
        raise
    finally:
        feed.close()
        run.released = "".join(watch.parts[: watch.sent])


class _Watch:
    """Checks each new part with the text before it, and the whole text whenever it has doubled,
    so that the total cost is linear."""

    def __init__(self, roles: Roles, run: Run) -> None:
        self._roles, self._run = roles, run
        self.parts: list[str] = []
        self.sent = self._length = 0
        self._whole_at = 2 * CONTEXT_CHARS
        self._context = ""

    def check(self, text: str) -> Procedure[None]:
        run = self._run
        self.parts.append(text)
        self._length += len(text)
        checked = self._context + text
        if self._length >= self._whole_at:
            checked, self._whole_at = "".join(self.parts), 2 * self._length
        self._context = checked[-CONTEXT_CHARS:]
        if run.settings.check_safe_route and not run.settings.shadow:
            score = yield from quick_score(self._roles, run, checked)
            if score < run.settings.threshold:
                run.early_score = score
