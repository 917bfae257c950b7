"""Offline training of the detectors and the guard. Nothing that serves imports this."""
