"""The script engine: a torchrun program of the user's own."""
