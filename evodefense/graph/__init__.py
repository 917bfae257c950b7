"""The defense as a compiled LangGraph."""
