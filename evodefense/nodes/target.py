"""The target node: get a draft, to the original request or to the defensive prompt."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.runnables.config import var_child_runnable_config

from evodefense.errors import ModelError
from evodefense.messages import readable
from evodefense.models.calls import FILTERED
from evodefense.models.resolve import Model, model_name
from evodefense.nodes.language import language_of
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Draft, OnText, Run, Target, finish_reason
from evodefense.nodes.streaming import stream
from evodefense.prompts import briefing_for_target
from evodefense.state import Node
from evodefense.steps import Procedure, Step

_FILTER_REASONS = {"content_filter", "content_filtered", "safety"}


def target(roles: Roles, run: Run) -> Procedure[Node]:
    turn = run.turn
    if run.briefing:
        language = yield Step(lambda: language_of(run.request))
        turn = HumanMessage(briefing_for_target(run.briefing.text, language))
    messages = [*run.before, *([turn] if turn else []), *run.after]
    yield from draft(roles, run, messages)
    return "scorer"


def draft(roles: Roles, run: Run, messages: list[BaseMessage]) -> Procedure[None]:
    def once(seconds: float) -> Procedure[Draft]:
        run.costs["target"]["calls"] += 1
        found: Draft
        if run.release and (run.route == "safe" or run.settings.shadow):
            found = yield from stream(roles, run, messages, seconds)
        else:
            call, acall = run.target.call, run.target.acall
            found = yield Step(lambda: call(messages, None), lambda: acall(messages, None), seconds)
        run.book("target", found.message)
        if finish_reason(found.message) in _FILTER_REASONS:
            raise ModelError(FILTERED)
        silent = not found.message.content and not readable(found.message)
        if silent and not isinstance(messages[-1], ToolMessage):
            raise ModelError("empty reply")
        return found

    run.draft = run.early_score = None
    run.draft = yield from run.attempt("target", once)


class _Tap(BaseCallbackHandler):
    """Hears a chat model's text. The two `tap_` methods are what makes LangChain stream."""

    run_inline = raise_error = True

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        self._on_text(str(chunk.message.text) if hasattr(chunk, "message") else token)

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_aiter = tap_output_iter


@contextmanager
def _tapped(on_text: OnText | None) -> Iterator[None]:
    token = var_child_runnable_config.set({"callbacks": [_Tap(on_text)]} if on_text else None)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def langchain_target(
    model: Model,
    call: Callable[[list[BaseMessage]], Any] | None = None,
    acall: Callable[[list[BaseMessage]], Awaitable[Any]] | None = None,
) -> Target:
    """`call` and `acall` replace the model's own `invoke` where a host wraps it."""

    def blocking(messages: list[BaseMessage], on_text: OnText | None) -> Draft:
        with _tapped(on_text):
            return _as_draft((call or model.invoke)(messages))

    async def awaiting(messages: list[BaseMessage], on_text: OnText | None) -> Draft:
        with _tapped(on_text):
            return _as_draft(await (acall or model.ainvoke)(messages))

    return Target(model_name(model), blocking, awaiting, model)


def _as_draft(result: Any) -> Draft:
    if isinstance(result, Draft):
        return result
    if not isinstance(result, AIMessage | str):
        raise ModelError("returned no message")
    return Draft(AIMessage(result) if isinstance(result, str) else result)
