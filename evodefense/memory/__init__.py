"""The experience memory, on Chroma."""
