"""Chat back ends: naming them, calling them safely, and running them locally."""
