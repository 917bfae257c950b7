"""The factory that `langgraph.json` names. `EVODEFENSE_*` variables configure it."""

import asyncio
from typing import Any

from evodefense.caching import load_once


@load_once(1)
def _build() -> Any:
    from evodefense.graph.build import build_graph

    graph = build_graph()
    # The server streams only a graph's output, and here the steps are what one came to see.
    return graph.copy({"output_channels": graph.stream_channels})


async def make_graph() -> Any:
    """The server calls this for every request, and allows no blocking call on its loop."""
    return await asyncio.to_thread(_build)
