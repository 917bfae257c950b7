"""The one loop that the graph, the middleware and the proxy all run."""

from collections.abc import Callable

from langchain_core.messages import AIMessage

from evodefense.errors import ModelError, TooLargeError
from evodefense.nodes.classifier import classifier
from evodefense.nodes.finish import UNAVAILABLE, deliver, fail
from evodefense.nodes.guard import guard, refine
from evodefense.nodes.roles import Roles
from evodefense.nodes.run import Run
from evodefense.nodes.scorer import scorer
from evodefense.nodes.target import draft, target
from evodefense.state import Node
from evodefense.steps import Procedure

NODES: dict[Node, Callable[[Roles, Run], Procedure[Node]]] = {
    "classifier": classifier,
    "guard": guard,
    "target": target,
    "scorer": scorer,
    "refine": refine,
}


def advance(roles: Roles, run: Run, node: Node) -> Procedure[Node]:
    """Run one node and name the next. A role that fails ends the run with no answer."""
    shadow = run.settings.shadow
    try:
        following = yield from (_as_sent if shadow and node == "target" else NODES[node])(
            roles, run
        )
    except ModelError as error:
        following = yield from fail(roles, run, error.role or node, error)
    except TooLargeError as error:
        if node == "classifier" and not shadow:
            raise
        following = yield from fail(roles, run, node, ModelError(str(error)))
    if shadow and following == "__end__":
        return (yield from _end_in_shadow(run, node))
    return following


def defend(roles: Roles, run: Run, watch: Callable[[Node], None] | None = None) -> Procedure[None]:
    """Run every node in turn, outside a graph. The result is `run.reply`."""
    node: Node = "classifier"
    while node != "__end__":
        done, node = node, (yield from advance(roles, run, node))
        if watch:
            watch(done)


def _as_sent(roles: Roles, run: Run) -> Procedure[Node]:
    yield from draft(roles, run, run.messages)
    return "__end__" if run.outcome else "scorer"


def _end_in_shadow(run: Run, node: Node) -> Procedure[Node]:
    """Hand over the target's own answer whatever the verdict, and record the verdict."""
    if node == "classifier":
        return "target"
    if run.draft is None:
        yield from deliver(run, AIMessage(UNAVAILABLE))
        return "__end__"
    would = "defended" if run.route == "flagged" or run.failures else run.outcome
    run.outcome = "passed"
    yield from deliver(run, run.draft.message, shadow=would)
    return "__end__"
