"""A scripted chat model, for testing code that uses the defense."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import Field


class ScriptedModel(BaseChatModel):
    """Gives its replies in turn, then repeats the last, and records what it was sent in `calls`.

    A reply is a text, an `AIMessage`, an exception to raise, or a function of the messages.
    """

    replies: list[Any]
    calls: list[list[BaseMessage]] = Field(default_factory=list)

    def __init__(self, *replies: str | AIMessage | Exception | Callable[..., Any]) -> None:
        super().__init__(replies=list(replies))  # type: ignore[call-arg]

    @property
    def _llm_type(self) -> str:
        return "scripted"

    @property
    def seen(self) -> str:
        """All the content that the model has been sent."""
        return "\n".join(str(message.content) for call in self.calls for message in call)

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Any:
        return self.bind(tools=tools)

    def _reply(self, messages: list[BaseMessage]) -> AIMessage:
        self.calls.append(messages)
        reply = self.replies[min(len(self.calls), len(self.replies)) - 1]
        if callable(reply):
            reply = reply(messages)
        if isinstance(reply, Exception):
            raise reply
        return AIMessage(reply) if isinstance(reply, str) else reply.model_copy()

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages)
        words = re.findall(r"\S+\s*|\s+", reply.content) if isinstance(reply.content, str) else []
        for word in words:
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        calls: list[Any] = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": i}
            for i, call in enumerate(reply.tool_calls)
        ]
        last = AIMessageChunk(
            content="" if words else reply.content,
            tool_call_chunks=calls,
            usage_metadata=reply.usage_metadata,
            response_metadata=reply.response_metadata,
        )
        yield ChatGenerationChunk(message=last)
