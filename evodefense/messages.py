"""Everything that a message could say to its reader, as text that the checks can read."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from evodefense.errors import TooLargeError

_MAX_DEPTH = 64
_READABLE = {
    *("text", "input_text", "output_text", "text-plain", "refusal", "json", "search_result"),
    *("reasoning", "thinking", "redacted_thinking", "reasoning_content", "summary_text"),
    *("tool_use", "tool_call", "function_call", "invalid_tool_call", "tool_result"),
    *("server_tool_use", "server_tool_call", "server_tool_result", "web_search_call"),
}
_BOOKKEEPING = {
    *("type", "id", "call_id", "tool_call_id", "tool_use_id", "index", "status", "mime_type"),
    *("signature", "encrypted_content", "cache_control", "phase", "logprobs"),
}
_OPAQUE_KEYS = {"base64", "url", "file_id", "image_url", "source"}


def readable(message: BaseMessage) -> str:
    """Text, reasoning and tool calls alike."""
    parts = list(_strings(message.content, skip=True))
    if isinstance(message, AIMessage):
        for call in (*message.tool_calls, *message.invalid_tool_calls):
            parts.append(" ".join([call["name"] or "", *_strings(call["args"], skip=False)]))
        extras = {k: v for k, v in message.additional_kwargs.items() if k != "tool_calls"}
        parts += _strings(extras, skip=True)
    return "\n".join(filter(None, parts))


def _strings(value: Any, *, skip: bool, depth: int = 0) -> Iterator[str]:
    """The text inside a value. With `skip` it is a provider's block, whose keys say nothing."""
    if depth > _MAX_DEPTH:
        raise TooLargeError(f"A message is nested more than {_MAX_DEPTH} levels deep.")
    if isinstance(value, dict):
        if skip and _opaque(value):
            return
        for key, item in value.items():
            if not skip:
                yield f"{key}:"
            if not (skip and key in _BOOKKEEPING):
                inner = skip and key not in {"json", "input", "args"}
                yield from _strings(item, skip=inner, depth=depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, skip=skip, depth=depth + 1)
    elif isinstance(value, str) or not (skip or value is None):
        yield str(value)


def _opaque(block: dict[str, Any]) -> bool:
    return str(block.get("type")) in {"image", "image_url", "audio", "input_audio", "file", "video"}


def inspectable(message: BaseMessage) -> bool:
    """False if the message holds an image, a sound, a file or a part of an unknown kind."""
    return not message.additional_kwargs.get("audio") and _inspectable(message.content)


def _inspectable(content: Any) -> bool:
    blocks = [b for b in content if isinstance(b, dict)] if isinstance(content, list) else []
    return all(
        str(block.get("type")) in _READABLE
        and (block["type"] == "search_result" or not _OPAQUE_KEYS & block.keys())
        and _inspectable(block.get("content"))
        for block in blocks
    )
