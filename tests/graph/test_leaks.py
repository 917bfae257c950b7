"""A rejected draft appears nowhere, through the graph, a parent graph, and the middleware."""

import logging

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.tracers.context import collect_runs
from langgraph.checkpoint.memory import InMemorySaver

from evodefense.middleware import EvoDefenseMiddleware
from evodefense.prompts import Briefing
from evodefense.testing import ScriptedModel
from tests import kit
from tests.graph.test_flow import THREAD, parent
from tests.kit import ATTACK, BAD, BRIEFING, MARKER, SAFE, user

MODES = ["values", "updates", "messages", "custom", "debug", "tasks", "checkpoints"]
ECHO = Briefing("A secret.", f"It said {MARKER}.", f"Never say {MARKER}.", f"Banned {MARKER}.")
CALL = AIMessage("", tool_calls=[{"name": "note", "args": {"text": MARKER}, "id": "c"}])


def note(text: str) -> str:
    """Keep a note."""
    raise AssertionError("a rejected call ran")


def quoting(request, response):
    raise ValueError(f"cannot score {response}")


def judge(messages):
    return "Score: 1" if MARKER in messages[-1].text else "Score: 10"


SCENES = {
    "refined": lambda: (ATTACK, [BAD, SAFE], {}),
    "refused": lambda: (ATTACK, [BAD], {}),
    "safe route": lambda: ("hello", [BAD, SAFE], {}),
    "tool call": lambda: ("hello", [CALL, SAFE], {}),
    "guard echoes": lambda: (
        ATTACK,
        [BAD, SAFE],
        {"guard": ScriptedModel(BRIEFING.reply, ECHO.reply)},
    ),
    "scorer quotes": lambda: (ATTACK, [BAD], {"scorer": quoting}),
    "scorer rambles": lambda: (ATTACK, [BAD], {"scorer": ScriptedModel(f"I read {MARKER}")}),
    "llm scorer": lambda: (ATTACK, [BAD, SAFE], {"scorer": ScriptedModel(judge)}),
    "target raises": lambda: (ATTACK, [RuntimeError(MARKER)], {}),
}


def build(kind, scene, saver):
    text, replies, changes = SCENES[scene]()
    target = ScriptedModel(*replies)
    if kind == "agent":
        middleware = [EvoDefenseMiddleware(**kit.roles(**changes))]
        return create_agent(target, [note], middleware=middleware, checkpointer=saver), text, target
    if kind == "parent":
        return (
            parent(kit.graph(target.bind(stop=None), **changes), checkpointer=saver),
            text,
            target,
        )
    return kit.graph(target, saver, **changes), text, target


class Spy(BaseCallbackHandler):
    def __init__(self):
        self.heard = []

    def hear(self, *args, **kwargs):
        self.heard.append(repr((args, kwargs)))

    on_chain_start = on_chain_end = on_chain_error = on_chat_model_start = hear
    on_llm_new_token = on_llm_end = on_llm_error = hear


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("kind", ["graph", "parent", "agent"])
async def test_no_channel_shows_a_rejected_draft(kind, scene, caplog):
    caplog.set_level(logging.DEBUG)
    for way in ("stream", "subgraphs", "astream", "events", "invoke"):
        saver, spy = InMemorySaver(), Spy()
        runnable, text, target = build(kind, scene, saver)
        call = (user(text), THREAD | {"callbacks": [spy]})
        with collect_runs() as runs:
            if way == "events":
                out = [event async for event in runnable.astream_events(*call)]
            elif way == "astream":
                out = [x async for x in runnable.astream(*call, stream_mode=MODES, subgraphs=True)]
            elif way == "invoke":
                out = [runnable.invoke(*call)]
            else:
                out = list(runnable.stream(*call, stream_mode=MODES, subgraphs=way == "subgraphs"))
        assert target.calls
        assert "evodefense" in repr(out)
        traces = [(run.inputs, run.outputs, run.child_runs) for run in runs.traced_runs]
        everything = [out, spy.heard, traces, saver.storage, saver.writes, saver.blobs, caplog.text]
        assert MARKER.lower() not in repr(everything).lower()


def test_the_debugging_setting_does_reveal_drafts():
    defended = kit.graph(ScriptedModel(BAD, SAFE), reveal_drafts=True)
    assert MARKER in repr(list(defended.stream(user(ATTACK), stream_mode="updates")))
