"""Evaluate the defense as the paper does, beside its baselines."""
