"""Pass checked text on to a LangGraph caller who is streaming, as if a chat model wrote it."""

import json
from collections.abc import Callable
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import (
    get_async_callback_manager_for_config,
    get_callback_manager_for_config,
)

from evodefense.nodes.run import Run
from evodefense.steps import Procedure, Step


def listening(config: RunnableConfig) -> bool:
    """Whether a chat model called under this config would stream."""
    callbacks = config.get("callbacks")
    handlers: Any = getattr(callbacks, "handlers", callbacks) or []
    return any(hasattr(handler, "tap_output_aiter") for handler in handlers)


class Relay:
    """Reports one model run to the caller's callbacks. `config` is that of the current node."""

    def __init__(self, run: Run, config: RunnableConfig) -> None:
        self._run, self.config = run, config
        self._manager: Any = None
        if listening(config):
            run.release = lambda text: self._send(AIMessageChunk(content=text, id=run.id))

    def _send(self, message: AIMessageChunk) -> Step:
        chunk, about = ChatGenerationChunk(message=message), {"name": "EvoDefense"}

        def blocking() -> None:
            if self._manager is None:
                start = get_callback_manager_for_config(self.config).on_chat_model_start
                (self._manager,) = start(about, [[]])
            self._manager.on_llm_new_token(chunk.text, chunk=chunk)

        async def awaiting() -> None:
            if self._manager is None:
                start = get_async_callback_manager_for_config(self.config).on_chat_model_start
                (self._manager,) = await start(about, [[]])
            await self._manager.on_llm_new_token(chunk.text, chunk=chunk)

        return Step(blocking, awaiting)

    def close(self) -> Procedure[None]:
        """Send what the caller has not had yet, with the decision record."""
        reply = self._run.reply
        if self._run.release and reply:
            yield self._send(_rest(reply, self._run.released))
            result = LLMResult(generations=[[ChatGeneration(message=reply)]])
            end: Callable[[], Any] = lambda: self._manager.on_llm_end(result)  # noqa: E731
            yield Step(end, end)


def _rest(reply: AIMessage, released: str) -> AIMessageChunk:
    calls: list[Any] = [
        {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": index}
        for index, call in enumerate(reply.tool_calls)
    ]
    return AIMessageChunk(
        content=reply.text.removeprefix(released) if released else reply.content,
        id=reply.id,
        additional_kwargs=reply.additional_kwargs,
        response_metadata=reply.response_metadata,
        usage_metadata=reply.usage_metadata,
        tool_call_chunks=calls,
        chunk_position="last",
    )


def tenant_of(config: RunnableConfig, context: Any, default: str) -> str:
    """The host names the tenant in `configurable` or in its context, which can be of any type."""
    named = config.get("configurable", {}).get("tenant")
    if named is None:
        named = (
            context.get("tenant") if isinstance(context, dict) else getattr(context, "tenant", None)
        )
    return default if named is None else str(named)
