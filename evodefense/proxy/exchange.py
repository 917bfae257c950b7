"""One chat completion: run the loop for each choice, and answer whole or as a stream."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Sequence

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from evodefense import steps
from evodefense.errors import InputError, TooLargeError
from evodefense.models.calls import TIMED_OUT
from evodefense.nodes.loop import defend
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run
from evodefense.proxy.wire import ApiError, ChatRequest, Json, event

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_CLIENTS_FAULT = {400, 404, 413, 422, 429}


class AsciiJSON(JSONResponse):
    """Escaped, since a lone surrogate in an answer has no UTF-8 form."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


def error_response(error: ApiError) -> Response:
    return AsciiJSON(
        error.body, error.status, {"retry-after": "1"} if error.status == 429 else None
    )


class Exchange(Response):
    """The work happens while the response is being sent, so a hang-up can cancel it."""

    def __init__(
        self, request: ChatRequest, roles: Roles, runs: Sequence[Run], record: Callable[[Run], None]
    ) -> None:
        super().__init__()
        self._request, self._roles, self._runs, self._record = request, roles, runs, record
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.parameters["model"],
        }
        self._begun: set[int] = set()
        self._sending = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        work = asyncio.create_task(self._answer(scope, receive))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            hang_up.cancel()

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        tasks = [asyncio.create_task(self._choice(i, run)) for i, run in enumerate(self._runs)]
        try:
            choices = await asyncio.gather(*tasks)
        except ApiError as error:
            if self._begun:
                await self._write(event(error.body), more=False)
            else:
                await error_response(error)(scope, receive, self._send)
            return
        finally:
            for task in tasks:
                task.cancel()
        read = sum(run.costs["target"]["input_tokens"] for run in self._runs)
        wrote = sum(run.costs["target"]["output_tokens"] for run in self._runs)
        usage = {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
        if self._request.stream:
            last = self._chunk([], usage=usage) if self._request.wants_usage else b""
            await self._write(last + b"data: [DONE]\n\n", more=False)
        else:
            body = {**self._head, "object": "chat.completion", "choices": choices, "usage": usage}
            await AsciiJSON(body)(scope, receive, self._send)

    async def _choice(self, index: int, run: Run) -> Json:
        if self._request.stream:
            run.release = lambda text: steps.Step(
                list, lambda: self._delta(index, {"content": text})
            )
        try:
            await steps.arun(defend(self._roles, run))
        except InputError as error:
            status = 413 if isinstance(error, TooLargeError) else 400
            raise ApiError(status, str(error), "invalid_request") from None
        finally:
            run.release = None
        self._record(run)
        assert run.reply
        if run.outcome == "error" and not run.released:
            raise _failure(run)
        choice: Json = {
            "message": {"role": "assistant", "content": run.reply.text},
            "finish_reason": "content_filter",
        }
        if run.outcome in {"passed", "defended"} and run.draft:
            choice = run.draft.native
        if self._request.stream:
            rest = {key: value for key, value in choice["message"].items() if value}
            rest["content"] = run.reply.text.removeprefix(run.released)
            if "tool_calls" in rest:
                rest["tool_calls"] = [{**c, "index": i} for i, c in enumerate(rest["tool_calls"])]
            await self._delta(index, rest)
            if run.outcome == "error":
                raise _failure(run)
            await self._delta(index, {}, choice["finish_reason"] or "stop")
        return {"index": index, **choice}

    async def _delta(self, index: int, delta: Json, finish: str | None = None) -> None:
        async with self._sending:
            if not self._begun:  # only now, so that an early failure still gets its status code
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await self._send(start)
            delta.pop("role", None)
            if index not in self._begun:
                self._begun.add(index)
                delta["role"] = "assistant"
            await self._write(
                self._chunk([{"index": index, "delta": delta, "finish_reason": finish}])
            )

    def _chunk(self, choices: list[Json], **more: Json) -> bytes:
        return event({**self._head, "object": "chat.completion.chunk", "choices": choices, **more})

    async def _write(self, body: bytes, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _failure(run: Run) -> ApiError:
    role, _, kind = (run.reason or "").partition(": ")
    if role != "target":
        return ApiError(503, "A safety check could not be run. Try again.", "check_unavailable")
    status = run.status if run.status in _CLIENTS_FAULT else 504 if kind == TIMED_OUT else 502
    return ApiError(status or 502, f"The upstream model failed: {kind}.", "upstream_error")
