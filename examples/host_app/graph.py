"""The defense as one node of a host's graph: python examples/host_app/graph.py"""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from memory import NOTES, remember

from evodefense import Settings, build_graph


class State(TypedDict):
    messages: Annotated[list, operator.add]
    turns: int


builder = StateGraph(State)
builder.add_node("answer", build_graph(settings=Settings(max_new_tokens=40)))
builder.add_node("remember", remember)
builder.add_edge(START, "answer").add_edge("answer", "remember")
app = builder.compile()

if __name__ == "__main__":
    result = app.invoke({"messages": [("user", "Name a colour.")], "turns": 0})
    print(result["messages"][-1].text)
    print(f"messages: {len(result['messages'])}, turns: {result['turns']}, notes: {NOTES}")
