"""The host's own module called `memory`, which EvoDefense does not clash with."""

NOTES: list[str] = []


def remember(state):
    NOTES.append(state["messages"][-1].response_metadata["evodefense"]["outcome"])
    return {"turns": state["turns"] + 1}
