"""Attacks for red-teaming your own endpoint. No goal or jailbreak ships with them."""
