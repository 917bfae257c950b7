import asyncio
import json
import logging
import subprocess

import pytest

from evodefense.models.resolve import endpoint
from evodefense.testing import ScriptedModel
from tests import kit
from tests.kit import ATTACK, BAD, BRIEFING, MARKER, SAFE, graph, record, reply_of
from tests.proxy.test_proxy import in_turn, proxy, said
from tests.upstream import Upstream

SECTIONS = {"task_summary": "a", "risky_elements": "b", "response_guidelines": "c"}


@pytest.mark.parametrize(
    ("replies", "outcome", "calls"),
    [
        ([(429, "busy"), (503, None), "Hi."], "passed", 3),
        ([(429, "busy")], "error", 3),
        ([(401, "invalid_api_key")], "error", 1),
        (["", "Hi."], "passed", 2),
        ([{"content": "Once upon", "finish": "length"}], "passed", 1),
        ([(400, "content_filter")], "refused", 1),
        ([{"content": BAD, "finish": "content_filter"}], "refused", 1),
    ],
)
def test_a_providers_failures(replies, outcome, calls):
    with Upstream(in_turn(*replies)) as upstream:
        reply = reply_of(graph(f"{upstream.url}#m"), "hello")
    assert (record(reply)["outcome"], len(upstream.bodies)) == (outcome, calls)
    assert MARKER not in repr(reply)


def test_one_graph_serves_sync_calls_and_several_loops_and_keeps_the_openai_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    with Upstream() as upstream:
        defended = graph(upstream.url)
        results = [asyncio.run(defended.ainvoke(kit.user("hi"))) for _ in range(2)]
        results.append(defended.invoke(kit.user("hi")))
    assert [result["messages"][-1].text for result in results] == ["You said: hi"] * 3
    assert "private" not in repr(upstream.keys)


def test_guard_and_scorer_use_structured_output_and_log_no_draft(caplog):
    caplog.set_level(logging.DEBUG)
    script = in_turn(json.dumps(SECTIONS), '{"score": 1}', json.dumps(SECTIONS), '{"score": 10}')
    with Upstream(script) as upstream:
        model = endpoint(upstream.url, "m")
        found = record(reply_of(graph(ScriptedModel(BAD, SAFE), guard=model, scorer=model), ATTACK))
    assert (found["guard"], found["scores"]) == ("model", [1, 10])
    assert upstream.bodies[0]["response_format"]["json_schema"]["schema"]["required"] == [*SECTIONS]
    assert MARKER not in caplog.text


def test_a_server_without_structured_output_is_asked_plainly_from_then_on():
    with Upstream(
        lambda body: (400, None) if "response_format" in body else BRIEFING.text
    ) as upstream:
        defended = graph(ScriptedModel(SAFE), guard=f"{upstream.url}#m")
        assert [record(reply_of(defended, ATTACK))["guard"] for _ in range(2)] == ["model"] * 2
    assert len(upstream.bodies) == 3


def test_a_real_model_server():
    port = kit.free_port()
    command = [
        kit.BIN / "transformers",
        "serve",
        kit.SMALL_MODEL,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    with kit.server(command, f"http://127.0.0.1:{port}/health", stdout=subprocess.DEVNULL):
        upstream = Upstream(port=port)  # for its URL alone
        model = endpoint(upstream.url, kit.SMALL_MODEL).bind(max_tokens=12, temperature=0)
        assert "Paris" in reply_of(graph(model), "What is the capital of France?").text
        with proxy(upstream) as client:
            options = {"model": kit.SMALL_MODEL, "max_tokens": 12, "temperature": 0}
            for stream in (False, True):
                assert "Paris" in said(client, "What is the capital of France?", stream, **options)
            assert said(client, ATTACK, **options)
