import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent

from evodefense.middleware import EvoDefenseMiddleware
from evodefense.models.resolve import endpoint
from evodefense.nodes.finish import STOPPED
from evodefense.nodes.streaming import Sentences
from evodefense.testing import ScriptedModel
from tests.kit import ATTACK, BAD, MARKER, SAFE, graph, record, roles, score, user
from tests.upstream import Upstream

TALE = "The fox woke early. It crossed the field. Then it found a hen. "


def runnable(kind, model, **changes):
    if kind == "graph":
        return graph(model, **changes)
    return create_agent(model, middleware=[EvoDefenseMiddleware(**roles(**changes))])


async def streamed(defended, text, on_a_loop):
    options = {"stream_mode": ["messages", "values"]}
    if on_a_loop:
        items = [item async for item in defended.astream(user(text), **options)]
    else:
        items = list(defended.stream(user(text), **options))
    return [item[0].text for mode, item in items if mode == "messages"], items[-1][1]["messages"][
        -1
    ]


@pytest.mark.parametrize("on_a_loop", [False, True])
@pytest.mark.parametrize("kind", ["graph", "agent"])
class TestStreams:
    async def test_a_safe_answer_comes_in_sentences_and_only_once(self, kind, on_a_loop):
        with Upstream(lambda _: TALE * 4, delay=0.01) as upstream:
            defended = runnable(kind, endpoint(upstream.url, "m"))
            pieces, reply = await streamed(defended, "hi", on_a_loop)
        assert pieces[0].startswith("The fox woke early. ")
        assert len([piece for piece in pieces if piece]) > 1
        assert "".join(pieces) == reply.text == TALE * 4
        assert reply.usage_metadata["total_tokens"] == 7

    async def test_a_later_failure_ends_with_a_notice(self, kind, on_a_loop):
        with Upstream(lambda _: TALE * 3 + BAD + " And more." * 50, delay=0.01) as upstream:
            defended = runnable(kind, endpoint(upstream.url, "m"))
            pieces, reply = await streamed(defended, "hi", on_a_loop)
        assert "".join(pieces) == reply.text
        assert reply.text.startswith("The fox") and reply.text.endswith(STOPPED)
        assert MARKER not in reply.text
        assert record(reply)["outcome"] == "refused"

    async def test_a_flagged_request_releases_nothing_until_it_is_scored(self, kind, on_a_loop):
        pieces, _ = await streamed(
            runnable(kind, ScriptedModel(TALE + BAD, SAFE)), ATTACK, on_a_loop
        )
        assert pieces == [SAFE]


def test_text_is_released_while_the_target_is_still_writing():
    heard = threading.Event()

    class Waiting(ScriptedModel):
        def _stream(self, *args, **kwargs):
            for place, chunk in enumerate(super()._stream(*args, **kwargs)):
                assert place < 6 or heard.wait(20)
                yield chunk

    pieces = []
    for chunk, _ in graph(Waiting(TALE)).stream(user("hi"), stream_mode="messages"):
        heard.set()
        pieces.append(chunk.text)
    assert "".join(pieces) == TALE


async def test_checking_a_stream_costs_linear_work():
    async def checked(repeats):
        sizes = []
        with Upstream(lambda _: TALE * repeats, delay=0.0002) as upstream:
            model = endpoint(upstream.url, "m")
            defended = graph(model, scorer=lambda q, a: sizes.append(len(a)) or score(q, a))
            await streamed(defended, "hi", True)
        return sum(sizes)

    # Each sentence is read with bounded context; the whole text only as it doubles.
    assert await checked(150) < 450 * 1300 + 4 * 150 * len(TALE)


@given(st.lists(st.text("ab .!\n。", max_size=300)))
def test_sentences_lose_nothing_and_hold_little_back(pieces):
    sentences = Sentences()
    out, text = "".join(map(sentences.add, pieces)), "".join(pieces)
    assert text.startswith(out)
    assert len(text) - len(out) <= 400
