"""A step of the loop as a LangGraph node."""

from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._runnable import RunnableCallable
from langgraph.runtime import Runtime

from evodefense import steps
from evodefense.graph.compiled import PRIVATE, TICKET
from evodefense.nodes.loop import advance
from evodefense.nodes.relay import Relay, tenant_of
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run, Target
from evodefense.prompts import parse_briefing
from evodefense.state import Node, State


def graph_node(name: Node, roles: Roles, target: Target) -> Runnable[Any, Any]:
    def visit(state: State, config: RunnableConfig, runtime: Runtime[Any]) -> steps.Procedure[Any]:
        private = PRIVATE[config["configurable"][TICKET]]
        resumed = name != "classifier" and not private
        if resumed or name == "classifier":
            tenant = tenant_of(config, runtime.context, roles.settings.tenant)
            private["run"] = Run(list(state["messages"]), target, roles.settings, tenant)
            private["relay"] = Relay(private["run"], config)
        run, relay = private["run"], private["relay"]
        relay.config = config
        if resumed:
            yield from _resume(roles, run, state, name)
        if run.reply is None:
            following = yield from advance(roles, run, name)
        else:  # the run ended while catching up; fixed edges may still lead through other nodes
            following = "__end__"
        update: dict[str, Any] = {**run.progress(), "next": following}
        runtime.stream_writer({"evodefense": {"node": name, **run.progress()}})
        if run.reply and not private.get("delivered"):
            private["delivered"] = True
            yield from relay.close()
            update["messages"] = [run.reply]
        return update

    def blocking(state: State, config: RunnableConfig, runtime: Runtime[Any]) -> Any:
        return steps.run(visit(state, config, runtime))

    async def awaiting(state: State, config: RunnableConfig, runtime: Runtime[Any]) -> Any:
        return await steps.arun(visit(state, config, runtime))

    return RunnableCallable(blocking, awaiting, name=name, trace=False)


def _resume(roles: Roles, run: Run, state: State, node: Node) -> steps.Procedure[None]:
    """A checkpoint holds no draft, so a resumed run screens its input and drafts again."""
    yield from advance(roles, run, "classifier")
    if run.reply:
        return
    run.route, run.rounds, run.scores = state["route"], state["rounds"], list(state["scores"])
    if state["defensive_prompt"]:
        run.briefing = parse_briefing(state["defensive_prompt"])
    if node == "scorer":
        yield from advance(roles, run, "target")
