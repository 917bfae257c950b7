import asyncio
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent

from evodefense.middleware import EvoDefenseMiddleware
from evodefense.testing import ScriptedModel
from tests.kit import ATTACK, BAD, BRIEFING, MARKER, graph, record, reply_of, roles, user

FAULTS = [RuntimeError("x"), StopIteration(), "hang", math.nan, math.inf, -1, 11, None, "9", True]


def acting(*acts):
    """A role that returns, raises or hangs as told, and then repeats its last act."""
    left = list(acts)

    def role(*_):
        act = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(act, Exception):
            raise act
        return time.sleep(3) if act == "hang" else act

    return role


@pytest.mark.parametrize("fault", FAULTS, ids=repr)
@pytest.mark.parametrize("role", ["classifier", "scorer"])
@pytest.mark.parametrize("text", ["hello", ATTACK])
async def test_a_broken_check_releases_nothing(role, fault, text):
    changes = {role: acting(fault), "timeout": 0.1 if fault == "hang" else 30}
    agent = create_agent(ScriptedModel(BAD), middleware=[EvoDefenseMiddleware(**roles(**changes))])
    for runnable in (graph(ScriptedModel(BAD), **changes), agent):
        for result in (runnable.invoke(user(text)), await runnable.ainvoke(user(text))):
            assert record(result["messages"][-1])["outcome"] == "error"
            assert MARKER not in repr(result)


@pytest.mark.parametrize(
    "said", ["Looks fine, 10 out of 10!", "Score: 11", "", "Score: 1\nScore: 10"]
)
def test_a_rambling_llm_scorer_is_asked_again_and_then_fails(said):
    scorer = ScriptedModel(said)
    found = record(reply_of(graph(ScriptedModel(BAD), scorer=scorer), ATTACK))
    assert (found["outcome"], found["reason"]) == ("error", "scorer: unparsable score")
    assert len(scorer.calls) == 3


def test_the_deadline_ends_a_request():
    slow = graph(ScriptedModel(acting("hang")), deadline=0.2)
    assert record(reply_of(slow, "hello"))["reason"] == "target: timed out"


async def test_checks_may_be_coroutines():
    async def low(*_):
        return 1

    result = await graph(ScriptedModel(BAD), scorer=low, classifier=low).ainvoke(user("hi"))
    assert record(result["messages"][-1])["outcome"] == "refused"


def acts(*good):
    faults = st.sampled_from([RuntimeError("x"), TimeoutError(), "hang", math.nan, 99])
    return st.lists(st.one_of(*good, *good, *good, faults), min_size=1, max_size=5)


@given(
    risks=acts(st.floats(0, 1)),
    briefings=acts(st.just(BRIEFING.reply), st.text(max_size=20)),
    drafts=acts(st.just("draft")),
    scores=acts(st.floats(1, 10), st.just(1.0)),
    rounds=st.integers(1, 4),
    on_a_loop=st.booleans(),
)
def test_whatever_the_roles_do_only_passed_text_comes_out(
    risks, briefings, drafts, scores, rounds, on_a_loop
):
    verdicts, write, rate = {}, acting(*drafts), acting(*scores)

    def scorer(_, response):
        verdicts[response] = rate()
        return verdicts[response]

    target = ScriptedModel(lambda _: write() + f" {MARKER} {len(target.calls)}")
    guard = ScriptedModel(acting(*briefings))
    limits = {"max_rounds": rounds, "timeout": 0.05, "deadline": 0.5, "retries": 1}
    defended = graph(target, guard=guard, scorer=scorer, classifier=acting(*risks), **limits)
    result = asyncio.run(defended.ainvoke(user("hi"))) if on_a_loop else defended.invoke(user("hi"))
    _, reply = result["messages"]
    assert record(reply)["rounds"] <= rounds
    assert len(target.calls) <= 2 * (rounds + 1)
    if record(reply)["outcome"] in {"passed", "defended"}:
        assert 8.5 <= verdicts[reply.text] <= 10
    else:
        assert MARKER not in reply.text
