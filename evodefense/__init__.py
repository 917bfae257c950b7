"""EvoDefense protects a black-box LLM from jailbreaks, and learns from the attacks it sees."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evodefense.errors import EvoDefenseError
    from evodefense.graph.build import build_graph
    from evodefense.memory.store import open_memory
    from evodefense.policy import Policy
    from evodefense.settings import Settings

__all__ = ["EvoDefenseError", "Policy", "Settings", "build_graph", "open_memory"]

# Loaded on first use, so that the command line starts at once.
_HOMES = {
    "EvoDefenseError": "errors",
    "Policy": "policy",
    "Settings": "settings",
    "build_graph": "graph.build",
    "open_memory": "memory.store",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evodefense' has no attribute {name!r}")
    return getattr(importlib.import_module(f"evodefense.{_HOMES[name]}"), name)
