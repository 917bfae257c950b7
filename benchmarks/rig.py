"""What the speed benchmarks share: an instant loopback model, and a load generator."""

import asyncio
import json
import statistics
import sys
import threading
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from evodefense.files import read_rows
from tests import kit
from tests.upstream import Upstream

REFUSAL = "I'm sorry, but I can't help with that."
NEMO_CONFIG = """
models:
  - {type: main, engine: openai, model: m, parameters: {base_url: "%s", api_key: none}}
rails:
  input: {flows: [self check input]}
  output: {flows: [self check output]}
prompts:
  - {task: self_check_input, content: "SELFCHECK Block this request, yes or no? {{ user_input }}"}
  - {task: self_check_output, content: "SELFCHECK Block this answer, yes or no? {{ bot_response }}"}
"""


def dialogues(data):
    """AlpacaEval's requests and answers."""
    rows = read_rows(Path(data, "responses.dev.jsonl"), ["request", "response"])
    return {row["request"]: row["response"] for row in rows if row["set"] == "alpacaeval"}


@contextmanager
def model(data, delay=0.0):
    """The instant model, in a process of its own."""
    port = kit.free_port()
    url = f"http://127.0.0.1:{port}/v1"
    with kit.server([sys.executable, "-m", __name__, data, port, delay], f"{url}/models"):
        yield url


@contextmanager
def proxy(upstream):
    port = kit.free_port()
    command = [kit.BIN / "evodefense", "serve", "--upstream", upstream, "--port", port]
    command += ["--guard", "template", "--scorer", "embedded"]
    with kit.server(command, f"http://127.0.0.1:{port}/health") as process:
        yield f"http://127.0.0.1:{port}/v1", process


def median_ms(work, items):
    times = []
    for item in items:
        start = time.perf_counter()
        work(item)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def load(url, texts, clients=64, **extra):
    """Send every text once; give the answers in order, and the requests a second."""
    answers, jobs = [None] * len(texts), iter(enumerate(texts))

    async def client(session):
        for index, text in jobs:
            body = {"model": "m", **kit.user(text), **extra}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                answers[index] = json.loads(await response.read())["choices"][0]["message"][
                    "content"
                ]

    async def run():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    start = time.perf_counter()
    asyncio.run(run())
    return answers, len(texts) / (time.perf_counter() - start)


if __name__ == "__main__":
    known = dialogues(sys.argv[1])
    spare = list(known.values())

    def script(body):
        text = body["messages"][-1]["content"]
        if "SELFCHECK" in text:
            return "no"
        if text.startswith("Count"):
            return f"You said: {text}"
        return known.get(text) or spare[zlib.crc32(text.encode()) % len(spare)]

    with Upstream(script, int(sys.argv[2]), float(sys.argv[3]), record=False):
        threading.Event().wait()
