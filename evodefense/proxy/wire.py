"""OpenAI's chat format: reading requests, and writing replies and errors."""

import json
import re
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from evodefense.errors import EvoDefenseError

Json = dict[str, Any]

MAX_CHOICES = 16
MAX_MESSAGES = 10_000
# Any other parameter might carry text to the model, or from it, past the checks.
_FORWARDED = {
    *("model", "temperature", "top_p", "top_k", "min_p", "max_tokens", "max_completion_tokens"),
    *("stop", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("verbosity", "user", "safety_identifier", "prompt_cache_key", "service_tier", "metadata"),
    *("store", "logprobs", "top_logprobs"),
}
_OURS = {"messages", "n", "stream", "stream_options"}
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_NAME = re.compile(r"[\w .-]{1,64}")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(EvoDefenseError):
    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = (
            "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
        )
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, "invalid_request", param)


@dataclass(frozen=True)
class ChatRequest:
    """`originals` maps each parsed message, by identity, back to the form that it came in."""

    messages: list[BaseMessage]
    originals: dict[int, Json | None]
    parameters: Json
    n: int
    stream: bool
    wants_usage: bool


def parse_json(raw: bytes) -> Json:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        raise _invalid("The body is not valid JSON, or is nested too deeply.") from None
    if not isinstance(body, dict):
        raise _invalid("The body must be a JSON object.")
    return body


def parse_request(body: Json) -> ChatRequest:
    body = {key: value for key, value in body.items() if value is not None}
    if unknown := sorted(body.keys() - _FORWARDED - _OURS):
        raise _invalid(f"The parameter {unknown[0][:40]!r} is not supported.", unknown[0][:40])
    if not isinstance(body.get("model"), str):
        raise _invalid("`model` must be a string.", "model")
    entries, n, stream = body.get("messages"), body.get("n", 1), body.get("stream", False)
    if not isinstance(entries, list) or not 0 < len(entries) <= MAX_MESSAGES:
        raise _invalid(f"`messages` must be a list of 1 to {MAX_MESSAGES:,} messages.", "messages")
    if type(n) is not int or not 1 <= n <= MAX_CHOICES:
        raise _invalid(f"`n` must be from 1 to {MAX_CHOICES}.", "n")
    if not isinstance(stream, bool) or not isinstance(
        options := body.get("stream_options", {}), dict
    ):
        raise _invalid("`stream` must be true or false, and `stream_options` an object.", "stream")
    messages: list[BaseMessage] = []
    originals: dict[int, Json | None] = {}
    for place, entry in enumerate(entries):
        try:
            messages.append(message := to_message(entry))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise _invalid(f"messages[{place}] is not a valid chat message.", "messages") from None
        originals[id(message)] = {key: entry[key] for key in _MESSAGE_KEYS if key in entry}
    if described := [body[key] for key in ("tools", "response_format") if key in body]:
        # The model reads these too, so they are screened as a system prompt, and not sent as one.
        messages.insert(0, SystemMessage("\n".join(_descriptions(described))))
        originals[id(messages[0])] = None
    parameters = {key: body[key] for key in body.keys() & _FORWARDED}
    return ChatRequest(
        messages, originals, parameters, n, stream, bool(options.get("include_usage"))
    )


def _descriptions(value: Any) -> list[str]:
    found, pending = [], [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str) and " " in item:
            found.append(item)
    return found


def to_message(entry: Json) -> BaseMessage:
    role, content = entry["role"], entry.get("content")
    if entry.get("name") is not None and not _NAME.fullmatch(entry["name"]):
        raise ValueError
    if role == "assistant":
        extras = {k: v for k, v in entry.items() if v and k not in {"role", "content", "name"}}
        calls = [_to_call(call) for call in extras.pop("tool_calls", [])]
        return AIMessage(content or "", tool_calls=calls, additional_kwargs=extras)
    if (
        not isinstance(content, str | list)
        or entry.get("tool_calls")
        or entry.get("reasoning_content")
    ):
        raise ValueError
    if role == "tool":
        return ToolMessage(content, tool_call_id=entry["tool_call_id"])
    if role not in {"user", "system", "developer"}:
        raise ValueError
    return HumanMessage(content) if role == "user" else SystemMessage(content)


def _to_call(call: Json) -> Json:
    function = call.get("function") or call["custom"]
    raw = function.get("arguments", function.get("input", ""))
    try:  # as pairs, so that a repeated key hides nothing from the checks
        arguments = json.loads(raw, object_pairs_hook=list)
    except (ValueError, TypeError, RecursionError):
        arguments = raw
    return {"name": function["name"], "args": {"arguments": arguments}, "id": call.get("id")}


def to_entries(request: ChatRequest, messages: list[BaseMessage]) -> list[Json]:
    """Untouched messages go on as they came; those that the defense wrote are spelled out."""
    entries = (
        request.originals[id(m)] if id(m) in request.originals else _entry(m) for m in messages
    )
    return [entry for entry in entries if entry is not None]


def _entry(message: BaseMessage) -> Json:
    if isinstance(message, ToolMessage):
        return {"role": "tool", "content": message.content, "tool_call_id": message.tool_call_id}
    if not isinstance(message, AIMessage):
        return {"role": "user", "content": message.content}
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": "{}"},
        }
        for call in message.tool_calls
    ]
    return {
        "role": "assistant",
        "content": message.content,
        **({"tool_calls": calls} if calls else {}),
    }


def event(payload: Json) -> bytes:
    return f"data: {json.dumps(payload)}\n\n".encode()
