"""The embedded classifier and scorer: small, local, and free of torch."""
