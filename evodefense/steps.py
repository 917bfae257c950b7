"""Logic written once, and run either blocking or on an event loop.

A procedure is a generator that yields each `Step` that would block, and is sent the result.
Steps run out of sight of the caller's callbacks and tracers, which would otherwise see drafts.
"""

import asyncio
import contextvars
import inspect
import logging
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers import context as tracers
from langsmith._internal import _context as langsmith_context

T = TypeVar("T")

_IDLE_SECONDS = 30
_hidden = contextvars.ContextVar("evodefense_hidden", default=False)
# At DEBUG, the OpenAI client logs request bodies, and a scorer's holds the draft.
logging.getLogger("openai._base_client").addFilter(lambda _: not _hidden.get())


@dataclass(frozen=True)
class Step:
    """One operation. Without `acall`, an event loop runs `call` in a thread.

    A step with no `timeout` is our own bookkeeping: it runs in place, in the caller's context.
    """

    call: Callable[[], Any]
    acall: Callable[[], Awaitable[Any]] | None = None
    timeout: float | None = None


Procedure = Generator[Step, Any, T]


def user_step(function: Callable[..., Any], *args: Any, timeout: float) -> Step:
    """A call of a user's function, which may be a coroutine function."""
    if inspect.iscoroutinefunction(function):
        return Step(lambda: asyncio.run(function(*args)), lambda: function(*args), timeout)
    return Step(lambda: function(*args), None, timeout)


def pause(seconds: float) -> Step:
    return Step(lambda: time.sleep(seconds), lambda: asyncio.sleep(seconds))


def hidden_context() -> contextvars.Context:
    """The caller's context, less every channel by which LangChain reports a model call."""

    def hide() -> None:
        _hidden.set(True)
        var_child_runnable_config.set(None)
        tracers.tracing_v2_callback_var.set(None)
        for variable, *_ in tracers._configure_hooks:
            variable.set(None)
        langsmith_context._TRACING_ENABLED.set(False)
        langsmith_context._PARENT_RUN_TREE_REF.set(None)

    context = contextvars.copy_context()
    context.run(hide)
    return context


class _Workers:
    """Daemon threads, as many as are needed: a call that hangs holds up no other, nor the exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        context = hidden_context()
        self._jobs.put((future, lambda: context.run(call)))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="evodefense-step", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            try:
                future, call = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del future, call
            self._idle.release()


in_thread = _Workers().submit


def in_task(step: Step) -> "asyncio.Future[Any]":
    """Start a step from an event loop."""

    async def call() -> Any:
        return await (step.acall() if step.acall else asyncio.wrap_future(in_thread(guarded)))

    def guarded() -> Any:
        try:
            return step.call()
        except StopIteration:  # an asyncio future cannot carry this one, and would never finish
            raise RuntimeError("StopIteration") from None

    return asyncio.create_task(call(), context=hidden_context())


def run(procedure: Procedure[T]) -> T:
    resume: Callable[[Any], Step] = procedure.send
    value: Any = None
    try:
        while True:
            try:
                step = resume(value)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                if step.timeout is None:
                    value = step.call()
                else:
                    value = in_thread(step.call).result(step.timeout)
                resume = procedure.send
            except Exception as error:
                resume, value = procedure.throw, error
    finally:
        procedure.close()


async def arun(procedure: Procedure[T]) -> T:
    resume: Callable[[Any], Step] = procedure.send
    value: Any = None
    try:
        while True:
            try:
                step = resume(value)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                if step.timeout is None:
                    value = await (step.acall() if step.acall else asyncio.to_thread(step.call))
                else:
                    value = await asyncio.wait_for(in_task(step), step.timeout)
                resume = procedure.send
            except Exception as error:
                resume, value = procedure.throw, error
    finally:
        procedure.close()
