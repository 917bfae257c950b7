"""The graph's state, which every stream and checkpoint shows. Drafts are kept in `nodes.run`."""

from typing import Annotated, Literal

from langchain_core.messages import AnyMessage
from langgraph.graph.message import add_messages
from typing_extensions import TypedDict

Node = Literal["classifier", "guard", "target", "scorer", "refine", "__end__"]
Route = Literal["safe", "review", "flagged"]


class Conversation(TypedDict):
    """The graph's input and output."""

    messages: Annotated[list[AnyMessage], add_messages]


class Progress(TypedDict, total=False):
    """What may be shown of a request under way. Every node rewrites all of it."""

    next: Node
    route: Route
    risk: float | None
    defensive_prompt: str
    improvement: str
    rounds: int
    score: float | None
    scores: list[float]
    draft: str | None


class State(Conversation, Progress):
    pass
