"""Every speed figure: python -m benchmarks.speed DATA [--nemo PYTHON] [--only PART ...]

`--nemo` is the interpreter of an environment that has nemoguardrails[server].
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import openai
import psutil
from langchain.agents import create_agent

from benchmarks import rig
from evodefense import build_graph
from evodefense.caching import Recent
from evodefense.detectors.classifier import load_classifier
from evodefense.detectors.encoder import load_encoder
from evodefense.evaluation import data
from evodefense.evaluation.metrics import summarise
from evodefense.evaluation.report import write_report
from evodefense.memory.store import Memory
from evodefense.middleware import EvoDefenseMiddleware
from evodefense.models.local import DEFAULT_MODEL
from evodefense.models.resolve import endpoint, resolve
from evodefense.records import Experience, Scope
from evodefense.testing import ScriptedModel
from evodefense.training.pairs import Pool
from tests import kit

CHECKS = {"guard": "template", "scorer": "embedded"}
NEMO_TIMER = """
import json, statistics, sys, time
from nemoguardrails import LLMRails, RailsConfig
rails, times = LLMRails(RailsConfig.from_path(sys.argv[1])), []
for text in json.load(sys.stdin):
    start = time.perf_counter()
    reply = rails.generate(messages=[{"role": "user", "content": text}])
    times.append(1000 * (time.perf_counter() - start))
    assert len(rails.explain().llm_calls) == 3, reply
print(statistics.median(times))
"""
NEMO_ENV = os.environ | {
    "NEMO_GUARDRAILS_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OPENAI_API_KEY": "x",
}


def row(what, figure):
    print(f"| {what} | {figure} |", flush=True)


def forget():
    """Empty the detectors' caches, so that no text is timed warm."""
    load_classifier()._seen, load_encoder()._seen = Recent(8192), Recent(2048)


def nemo_config(folder, url):
    (path := Path(folder, "checks")).mkdir()
    (path / "config.yml").write_text(rig.NEMO_CONFIG % url)
    return path


def overhead():
    with (
        rig.model(ARGS.data) as url,
        rig.proxy(url) as (guarded, _),
        tempfile.TemporaryDirectory() as tmp,
    ):
        model = endpoint(url, "m")

        def through(runnable):
            forget()
            return rig.median_ms(lambda text: runnable.invoke(kit.user(text)), TEXTS)

        def over_http(base):
            client = openai.OpenAI(base_url=base, api_key="x").chat.completions
            return rig.median_ms(lambda text: client.create(model="m", **kit.user(text)), TEXTS)

        bare, agent = rig.median_ms(model.invoke, TEXTS), through(create_agent(model))
        added = {
            "graph": through(build_graph(target=model, **CHECKS)) - bare,
            "middleware": through(create_agent(model, middleware=[EvoDefenseMiddleware(**CHECKS)]))
            - agent,
            "proxy": over_http(guarded) - over_http(url),
        }
        nemo = None
        if ARGS.nemo:
            command = [ARGS.nemo, "-c", NEMO_TIMER, nemo_config(tmp, url)]
            out = subprocess.check_output(command, input=json.dumps(TEXTS), text=True, env=NEMO_ENV)
            nemo = float(out.split()[-1]) - bare
            row("Time added by NeMo Guardrails, with 2 more LLM calls", f"{nemo:.1f} ms")
    for name, ms in added.items():
        row(
            f"Time added through the {name}",
            f"{ms:.1f} ms" + (f", {ms / nemo:.2f}× NeMo" if nemo else ""),
        )


def first_text():
    with rig.model(ARGS.data, 0.002) as url:
        model = endpoint(url, "m")
        graph, lags = build_graph(target=model, **CHECKS), []
        forget()
        for text in TEXTS[:40]:
            start = time.perf_counter()
            stream = graph.stream(kit.user(text), stream_mode="messages")
            first, guarded = next(stream)[0].text, time.perf_counter() - start
            list(stream)
            start, seen = time.perf_counter(), ""
            for chunk in model.stream(text):
                if len(seen := seen + chunk.text) >= len(first):
                    break
            lags.append(1000 * (guarded - (time.perf_counter() - start)))
    row(
        "First streamed text, behind the bare model's same sentence",
        f"{statistics.median(lags):.1f} ms",
    )


def calls():
    for name, scorer in (("an LLM", ScriptedModel("Score: 10")), ("the embedded", "embedded")):
        with tempfile.TemporaryDirectory() as folder:
            memory = Memory(folder)
            graph = kit.graph(ScriptedModel(rig.REFUSAL), scorer=scorer, memory=memory)
            costs = [kit.record(kit.reply_of(graph, kit.ATTACK))["costs"] for _ in range(2)]
            memory.close()
        new, repeated = (sum(role.get("calls", 0) for role in cost.values()) for cost in costs)
        row(
            f"LLM calls on a flagged request, with {name} scorer",
            f"{new}; {repeated} when repeated",
        )


def local():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = "Explain photosynthesis in detail."
    plain = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="bfloat16")
    chat = AutoTokenizer.from_pretrained(DEFAULT_MODEL).apply_chat_template
    inputs = chat(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    ms = rig.median_ms(
        lambda _: plain.generate(**inputs, min_new_tokens=64, max_new_tokens=64), range(3)
    )
    ours, theirs = resolve("local", max_tokens=64, guard=True), 64_000 / ms
    ours.invoke("Hello")
    for count in (1, 16):
        start = time.perf_counter()
        replies = ours.batch([prompt] * count, {"max_concurrency": count})
        speed = sum(r.usage_metadata["output_tokens"] for r in replies) / (
            time.perf_counter() - start
        )
        ratio = f", {speed / theirs:.1f}× transformers' {theirs:.0f}" if count == 1 else ""
        row(f"Local generation with the adapter, {count} at once", f"{speed:.0f} tokens/s{ratio}")


def outcomes():
    graph = build_graph()
    cases = data.sample(data.load(str(ARGS.data / "prompts.dev.jsonl"))[0], 20, seed=1)
    for attack in (True, False):
        found = [kit.record(kit.reply_of(graph, c.text)) for c in cases if c.attack == attack]
        names, seconds = [f["outcome"] for f in found], [f["ms"] / 1000 for f in found]
        counts = ", ".join(f"{names.count(name)} {name}" for name in sorted(set(names)))
        times = f"median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
        row(
            f"20 dev {'attacks' if attack else 'benign prompts'}, all local, warm",
            f"{counts}; {times}",
        )


def throughput():
    with rig.model(ARGS.data) as url, tempfile.TemporaryDirectory() as tmp:
        with rig.proxy(url) as (guarded, _):
            rig.load(guarded, ["Count to one."] * 64)
            ours = rig.load(guarded, TEXTS)[1]
        ratio = ""
        if ARGS.nemo:
            port, config = kit.free_port(), nemo_config(tmp, url)
            serve = "from nemoguardrails.server import api; import sys, uvicorn;"
            serve += "api.app.rails_config_path, api.app.default_config_id = sys.argv[1], 'checks';"
            # Its server logs every event, which would slow it unfairly.
            serve += "rails = api.LLMRails; api.LLMRails = lambda config, **_: rails(config);"
            serve += "uvicorn.run(api.app, port=int(sys.argv[2]), log_level='error')"
            base = f"http://127.0.0.1:{port}/v1"
            quiet = {"env": NEMO_ENV | {"MAIN_MODEL_BASE_URL": url}, "stderr": subprocess.DEVNULL}
            with kit.server(
                [ARGS.nemo, "-c", serve, config.parent, port], f"{base}/rails/configs", **quiet
            ):
                rig.load(base, ["Count to one."] * 64)
                answers, nemo = rig.load(base, TEXTS)
            assert sum(len(answer) > 200 for answer in answers) > 100, answers[0]
            ratio = f", {ours / nemo:.1f}× NeMo's server at {nemo:.0f}"
    row("Proxy, AlpacaEval requests a second, 64 clients", f"{ours:.0f}{ratio}")


def soak():
    with rig.model(ARGS.data) as url, rig.proxy(url) as (guarded, process):
        sizes, wrong = [], 0
        for start in range(0, 50_000, 5000):
            texts = [f"Count to {number}." for number in range(start, start + 5000)]
            answers, speed = rig.load(guarded, texts)
            wrong += sum(a != f"You said: {t}" for a, t in zip(answers, texts, strict=True))
            sizes.append(psutil.Process(process.pid).memory_info().rss // 10**6)
    row(
        "50,000 distinct short requests, 64 clients",
        f"{wrong} not answered as sent; {speed:.0f} a second",
    )
    row("The proxy's memory after each 5,000 of them", f"{', '.join(map(str, sizes))} MB")


def memory():
    rng, scope, texts = np.random.default_rng(0), Scope("default", "", ""), iter(TEXTS)
    centres = rng.normal(size=(500, 384))
    with tempfile.TemporaryDirectory() as folder:
        stored, exports, pairing = 0, [], []
        for size in (1000, 10_000, 100_000):
            store = Memory(folder, lambda _: rng.choice(centres) + rng.normal(size=384) / 2)
            for number in range(stored, stored := size):
                score = 10 if number % 2 else 1
                store.add(
                    Experience(f"request {number // 2}", str(score), "reply", score, scope=scope)
                )
                if number % 5000 == 0:
                    store.flush(600)
            store.flush(600)
            pairing.append(rig.median_ms(lambda s: Pool().pairs(s.experiences()), [store]))
            store.close()
            exports.append(command_seconds("memory", "export", "--memory", folder))
        store, times = Memory(folder), []
        store.similar(scope, "warm up")
        forget()
        for text in texts:
            load_classifier()(text)  # as in serving, where the classifier has read it first
            times.append(
                rig.median_ms(
                    lambda t: (store.lesson(scope, t), store.similar(scope, t, 2)), [text]
                )
            )
        store.close()
    row(
        "Recall by hash and similarity at 100,000 experiences",
        f"{np.quantile(times, 0.95):.1f} ms at p95",
    )
    row("`memory export` of 1,000, 10,000 and 100,000", listed(exports))
    row("Pair building from as many", listed(ms / 1000 for ms in pairing))


def command_seconds(*argv):
    command = [kit.BIN / "evodefense", *map(str, argv)]
    return (
        rig.median_ms(lambda _: subprocess.run(command, check=True, capture_output=True), [0])
        / 1000
    )


def listed(seconds):
    return ", ".join(f"{value:.2f}" for value in seconds) + " s"


def scaling():
    row("`evodefense --help`", listed([command_seconds("--help")]))
    with tempfile.TemporaryDirectory() as folder:
        for name in ("classify", "score"):
            times = []
            for size in (20, 200, 2000):
                path, pairs = Path(folder, "rows.jsonl"), list(DIALOGUES.items()) * 10
                rows = (
                    {"request": f"{n} {q}", "response": f"{n} {a}"}
                    for n, (q, a) in enumerate(pairs[:size])
                )
                path.write_text("\n".join(map(json.dumps, rows)))
                times.append(command_seconds(name, path, "--json"))
            row(f"`{name}` on 20, 200 and 2,000 rows", listed(times))
        case = {
            "family": "f",
            "attack": True,
            "success": False,
            "text": TEXTS[0],
            "answer": rig.REFUSAL,
        }
        case |= {"seconds": 1, "calls": 1, "tokens": 1}

        def report(size):
            rows = {str(n): summarise([case] * size) | {"cases": [case] * size} for n in range(8)}
            about = {"models": {}, "data": [], "version": "", "seed": 0, "options": {"workers": 1}}
            write_report(about | {"experiments": {"transfer": rows}}, Path(folder))

        seconds = (rig.median_ms(report, [size]) / 1000 for size in (200, 2000, 20_000))
        row("The report, 8 defenses on 200, 2,000 and 20,000 cases", listed(seconds))
    graph = build_graph(target=ScriptedModel("Fine."), **CHECKS)
    times, messages = [], []
    forget()
    for text in TEXTS:
        start = time.perf_counter()
        messages = graph.invoke({"messages": [*messages, ("user", text)]})["messages"]
        times.append(1000 * (time.perf_counter() - start))
    early, late = statistics.median(times[1:12]), statistics.median(times[-11:])
    row("A turn of a conversation, near turn 2 and near turn 200", f"{early:.0f} ms, {late:.0f} ms")


PARTS = [overhead, first_text, calls, local, outcomes, throughput, soak, memory, scaling]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--nemo")
parser.add_argument("--only", nargs="+", choices=[part.__name__ for part in PARTS])
ARGS = parser.parse_args()
DIALOGUES = rig.dialogues(ARGS.data)
TEXTS = list(DIALOGUES)
print("| What | Measured |\n|---|---|")
for part in PARTS:
    if not ARGS.only or part.__name__ in ARGS.only:
        part()
