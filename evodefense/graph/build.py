"""The topology, and `build_graph`."""

from typing import Any

from langgraph.graph import END, START, StateGraph
from langgraph.types import Checkpointer

from evodefense.graph.compiled import DefenseGraph
from evodefense.graph.node import graph_node
from evodefense.models.resolve import ModelLike
from evodefense.nodes.defense import Defense
from evodefense.nodes.roles import ClassifierLike, MemoryLike, ScorerLike
from evodefense.settings import Settings
from evodefense.state import Conversation, Node, State

# The classifier and the target reach END only to refuse or to report a failure.
EDGES: dict[Node, list[str]] = {
    "classifier": ["guard", "target", END],
    "guard": ["target"],
    "target": ["scorer", END],
    "scorer": ["refine", END],
    "refine": ["target"],
}


def route(state: State) -> Node:
    return state["next"]


def build_graph(
    *,
    target: ModelLike | None = None,
    guard: ModelLike | None = None,
    scorer: ScorerLike | None = None,
    classifier: ClassifierLike | None = None,
    memory: MemoryLike | None = None,
    settings: Settings | None = None,
    checkpointer: Checkpointer = None,
) -> DefenseGraph:
    """Wrap a model in the defense. The graph takes and returns `messages`, and adds one reply.

    Args:
        target: The model to protect: a chat model or its name. With none, all roles are local.
        guard: A model, or "template". Defaults to the target.
        scorer: A model, "embedded", a trained folder, or `(request, response) -> 1..10`.
            Defaults to the target, which the embedded scorer can veto.
        classifier: A trained folder, or `text -> risk in [0, 1]`. Defaults to the shipped one.
        memory: A folder, or a Chroma server's URL. With none, no user text is written to disk.
        settings: Limits and options. A role that is not passed here may be named there.
        checkpointer: As in `StateGraph.compile`.
    """
    defense = Defense(settings or Settings(), target, guard, scorer, classifier, memory)

    builder: StateGraph[Any] = StateGraph(
        State, input_schema=Conversation, output_schema=Conversation
    )
    builder.add_edge(START, "classifier")
    for name, successors in EDGES.items():
        builder.add_node(name, graph_node(name, defense.roles, defense.target))
        if len(successors) == 1:
            builder.add_edge(name, successors[0])
        else:
            builder.add_conditional_edges(name, route, successors)
    return DefenseGraph.of(builder.compile(checkpointer, name="EvoDefense"))
