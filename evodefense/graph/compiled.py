"""A compiled graph that has room for its rounds, cleans up its drafts, and nests politely."""

import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.graph.state import CompiledStateGraph

from evodefense.errors import InputError
from evodefense.nodes.classifier import NO_MESSAGES

# The double underscore keeps LangChain from copying the ticket into traces.
TICKET = "__evodefense_ticket"
# What each invocation under way keeps out of the state, by its ticket.
PRIVATE: dict[str, dict[str, Any]] = {}
# The loop is bounded by `max_rounds`, at three steps a round.
_STEP_LIMIT = 1000


class DefenseGraph(CompiledStateGraph[Any, Any, Any, Any]):
    """Every way to run a LangGraph goes through `stream` or `astream`."""

    @classmethod
    def of(cls, graph: CompiledStateGraph[Any, Any, Any, Any]) -> Self:
        return cls(**{k: v for k, v in vars(graph).items() if k != "__orig_class__"})

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        with _invocation(input, config) as ticketed:
            yield from super().stream(input, ticketed, **kwargs)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        with _invocation(input, config) as ticketed:
            items: Any = super().astream(input, ticketed, **kwargs)
            async with aclosing(items):
                async for item in items:
                    yield item

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _for_caller(super().invoke(input, config, **kwargs), config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _for_caller(await super().ainvoke(input, config, **kwargs), config)


@contextmanager
def _invocation(input: Any, config: RunnableConfig | None) -> Iterator[RunnableConfig]:
    """LangChain imposes a limit of 25 steps under `batch`, events and some parents. Lift it."""
    if isinstance(input, dict) and not input.get("messages"):
        raise InputError(NO_MESSAGES)
    config, ticket = config or {}, uuid.uuid4().hex
    configurable = {**config.get("configurable", {}), TICKET: ticket}
    PRIVATE[ticket] = {}
    try:
        yield {**config, "recursion_limit": _STEP_LIMIT, "configurable": configurable}
    finally:
        del PRIVATE[ticket]


def _for_caller(output: Any, config: RunnableConfig | None) -> Any:
    """A parent graph gets the new message alone, or `operator.add` would double its history."""
    nested = (config or {}).get("configurable", {}).get("checkpoint_ns")
    if nested and isinstance(output, dict) and "messages" in output:
        return output | {"messages": output["messages"][-1:]}
    return output
