"""An OpenAI-compatible proxy that puts the defense in front of any such server."""
