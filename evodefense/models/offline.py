"""Blocking model calls for training, attacks and evaluation, and a cache that meters them."""

import contextvars
import json
import threading
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, Generation

from evodefense import steps
from evodefense.files import Journal
from evodefense.models.calls import attempt
from evodefense.models.resolve import Model, with_form
from evodefense.models.writing import Field
from evodefense.prompts import spoken
from evodefense.records import digest

_SECONDS = 600
# Calls, tokens and `saved_ms` of the work under way, for whoever set it.
meter: contextvars.ContextVar[Counter[str] | None] = contextvars.ContextVar("meter", default=None)


def complete(model: Model, prompt: Any, form: Sequence[Field] = ()) -> str:
    """A reply's text, retried as in serving. A local model fills `form`, whose heading is cut."""
    asked = with_form(model, list(form), None) if form else model

    def once(seconds: float) -> steps.Procedure[Any]:
        return (yield steps.Step(lambda: asked.invoke(prompt), None, seconds))

    deadline = time.monotonic() + _SECONDS
    reply = steps.run(attempt("model", once, timeout=_SECONDS, deadline=deadline, retries=3))
    text = spoken(reply if isinstance(reply, str) else str(reply.text))
    return text.removeprefix(form[0].heading).strip() if len(form) == 1 else text


class CallCache(BaseCache):
    """Each distinct call is paid for once. A hit is metered as the call that it stands for."""

    def __init__(self, path: Path) -> None:
        self._journal = Journal(path)
        self._started: dict[tuple[int, str], float] = {}

    def attach(self, model: Model) -> Model:
        return (
            model.model_copy(update={"cache": self}) if isinstance(model, BaseChatModel) else model
        )

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        key = digest(prompt, llm_string)
        _book(calls=1)
        if (entry := self._journal.get(key)) is None:
            self._started[threading.get_ident(), key] = time.monotonic()
            return None
        message = AIMessage(**entry["message"])
        _book(saved_ms=entry["ms"], tokens=_tokens(message))
        return [ChatGeneration(message=message)]

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        key, now = digest(prompt, llm_string), time.monotonic()
        ms = round((now - self._started.pop((threading.get_ident(), key), now)) * 1000)
        message: Any = getattr(return_val[0], "message", None)
        _book(tokens=_tokens(message))
        if message.text.strip():
            kept = message.model_dump_json(
                include={"content", "response_metadata", "usage_metadata"}
            )
            self._journal.put(key, {"message": json.loads(kept), "ms": ms})

    def clear(self, **_: Any) -> None:
        self._journal.clear()


def _tokens(message: AIMessage) -> int:
    return message.usage_metadata["total_tokens"] if message.usage_metadata else 0


def _book(**amounts: int) -> None:
    if (counter := meter.get()) is not None:
        counter.update(amounts)
