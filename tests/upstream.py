"""A scripted OpenAI-compatible server on loopback."""

import asyncio
import json
import re
import threading

from aiohttp import web

USAGE = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}


def echo(body):
    return f"You said: {body['messages'][-1]['content']}"


class Upstream:
    """`script(body)` gives a text, a message, or a (status, error code) pair."""

    def __init__(self, script=echo, port=0, delay=0.0, record=True):
        self.script, self.port, self.delay, self.record = script, port, delay, record
        self.bodies, self.keys, self.cancelled = [], [], 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    async def _start(self):
        app = web.Application(client_max_size=2**25)
        app.add_routes(
            [web.post("/v1/chat/completions", self._chat), web.get("/v1/models", _models)]
        )
        options = {"handler_cancellation": True, "shutdown_timeout": 0.01, "access_log": None}
        self._runner = web.AppRunner(app, **options)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def _chat(self, request):
        body = await request.json()
        if self.record:
            self.bodies.append(body)
            self.keys.append(request.headers.get("authorization"))
        reply = self.script(body)
        if isinstance(reply, tuple):
            error = {"message": "ZEBRA7741 went wrong", "code": reply[1]}
            return web.json_response({"error": error}, status=reply[0])
        message = {"role": "assistant"} | ({"content": reply} if isinstance(reply, str) else reply)
        finish = message.pop("finish", "tool_calls" if "tool_calls" in message else "stop")
        head = {"id": "up-1", "created": 1, "model": body["model"]}
        try:
            if body.get("stream"):
                return await self._stream(request, head, message, finish)
            await asyncio.sleep(self.delay)
        except (asyncio.CancelledError, ConnectionError):
            self.cancelled += 1
            raise
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return web.json_response(
            head | {"object": "chat.completion", "choices": choices, "usage": USAGE}
        )

    async def _stream(self, request, head, message, finish):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        words = re.findall(r"\S+\s*", message.get("content") or "")
        deltas = [{"role": "assistant", "content": word} for word in words]
        for index, call in enumerate(message.get("tool_calls", [])):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            opening = call | {
                "index": index,
                "function": {"name": name, "arguments": arguments[:5]},
            }
            rest = {"index": index, "function": {"arguments": arguments[5:]}}
            deltas += [{"role": "assistant", "tool_calls": [part]} for part in (opening, rest)]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}]
        for chunk in [*chunks, {"choices": [], "usage": USAGE}]:
            await asyncio.sleep(self.delay)
            payload = json.dumps(head | {"object": "chat.completion.chunk"} | chunk)
            await response.write(f"data: {payload}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response


async def _models(_):
    return web.json_response({"object": "list", "data": [{"id": "mock", "object": "model"}]})


def tool_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": function}]}
