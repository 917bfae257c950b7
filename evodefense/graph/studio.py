"""The factory that `langgraph.json` names. `EVODEFENSE_*` variables configure it."""

import asyncio
from typing import Any

from evodefense.caching import load_once


@load_once(1)
def _build() -> Any:
    from evodefense.graph.build import build_graph

    return build_graph()


async def make_graph() -> Any:
    """The server calls this for every request, and allows no blocking call on its loop."""
    return await asyncio.to_thread(_build)
