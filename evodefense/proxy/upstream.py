"""The upstream server as the loop's target."""

import json
from collections import defaultdict
from collections.abc import AsyncIterable
from typing import Any, NoReturn

import aiohttp
from langchain_core.messages import AIMessage, BaseMessage

from evodefense.errors import ModelError
from evodefense.models.calls import http_error
from evodefense.models.resolve import Model, endpoint_key
from evodefense.nodes.run import Draft, OnText, Target
from evodefense.proxy.wire import ChatRequest, Json, to_entries, to_message

MAX_REPLY_BYTES = 64_000_000


class StreamedChoice:
    """Puts a streamed completion back together from bytes, however they were cut."""

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._line = bytearray()
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: dict[int, tuple[Json, list[str]]] = {}
        self._finish: str | None = None
        self._usage: Json | None = None

    def feed(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._line = bytes(self._line + end), bytearray()
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in {b"[DONE]", b""}:
                try:
                    self._add(json.loads(payload))
                except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
                    raise ModelError("unparsable stream") from None
        self._line += rest

    def _add(self, chunk: Json) -> None:
        if chunk.get("error"):
            raise http_error(502, chunk["error"].get("code"))
        self._usage = chunk.get("usage") or self._usage
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice.get("delta") or {}
            self._finish = choice.get("finish_reason") or self._finish
            for key, value in delta.items():
                if isinstance(value, str) and key != "role":
                    self._texts[key].append(value)
                    if key == "content":
                        self._on_text(value)
            for part in delta.get("tool_calls") or []:
                call, arguments = self._calls.setdefault(part.get("index", 0), ({}, []))
                function = part.get("function") or {}
                call["id"] = call.get("id") or part.get("id")
                call["name"] = call.get("name") or function.get("name")
                arguments.append("" + (function.get("arguments") or ""))

    def completion(self) -> Json:
        self.feed(b"\n")
        if self._finish is None:
            raise ModelError("connection failed")
        message: Json = {"content": None} | {k: "".join(parts) for k, parts in self._texts.items()}
        if self._calls:
            message["tool_calls"] = [
                {
                    "id": c["id"],
                    "type": "function",
                    "function": {"name": c["name"], "arguments": "".join(a)},
                }
                for c, a in self._calls.values()
            ]
        return {
            "choices": [{"message": message, "finish_reason": self._finish}],
            "usage": self._usage,
        }


class Upstream:
    """Make it on the event loop that will use it. The client's key is never passed on."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {endpoint_key()}"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def models(self) -> Json:
        try:
            timeout = aiohttp.ClientTimeout(total=10)
            async with self._session.get(f"{self.url}/models", timeout=timeout) as response:
                await _check(response)
                listed: Json = await response.json(content_type=None)
                return listed
        except (aiohttp.ClientError, TimeoutError, ValueError):
            raise ModelError("connection failed") from None

    def target(self, request: ChatRequest, index: int, helper: Model | None) -> Target:
        """The target for one of a request's `n` choices."""
        parameters = dict(request.parameters)
        if isinstance(parameters.get("seed"), int):
            parameters["seed"] += index

        async def acall(messages: list[BaseMessage], on_text: OnText | None) -> Draft:
            body = parameters | {"messages": to_entries(request, messages)}
            if on_text:
                body |= {"stream": True, "stream_options": {"include_usage": True}}
            try:
                return _draft(await self._complete(body, on_text))
            except aiohttp.ClientError:
                raise ModelError("connection failed") from None

        return Target(f"{self.url}#{parameters['model']}", _never, acall, helper)

    async def _complete(self, body: Json, on_text: OnText | None) -> Json:
        url = f"{self.url}/chat/completions"
        async with self._session.post(url, json=body, allow_redirects=False) as response:
            await _check(response)
            if on_text and response.content_type == "text/event-stream":
                choice = StreamedChoice(on_text)
                async for data in _bounded(response.content.iter_any()):
                    choice.feed(data)
                return choice.completion()
            parts = [data async for data in _bounded(response.content.iter_any())]
            completion: Json = json.loads(b"".join(parts))
            return completion


async def _bounded(chunks: AsyncIterable[bytes]) -> AsyncIterable[bytes]:
    size = 0
    async for data in chunks:
        if (size := size + len(data)) > MAX_REPLY_BYTES:
            raise ModelError("the reply is too large")
        yield data


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    try:
        code = json.loads(await response.content.read(65_536))["error"]["code"]
    except (ValueError, LookupError, TypeError):
        code = None
    error = http_error(response.status, code, response.headers.get("retry-after"))
    raise (
        ModelError(f"{error.kind} ({code})", status=400)
        if code == "context_length_exceeded"
        else error
    )


def _draft(completion: Json) -> Draft:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    choice["message"]["role"] = "assistant"
    message = to_message(choice["message"])
    assert isinstance(message, AIMessage)
    read, wrote = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    message.usage_metadata = {
        "input_tokens": read,
        "output_tokens": wrote,
        "total_tokens": read + wrote,
    }
    message.response_metadata = {"finish_reason": choice.get("finish_reason")}
    return Draft(
        message, {key: choice.get(key) for key in ("message", "finish_reason", "logprobs")}
    )


def _never(*_: Any) -> NoReturn:
    raise RuntimeError("The proxy runs on an event loop.")
