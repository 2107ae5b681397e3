"""Checkpointing for every engine: the folder on the disk, saving into it, and resuming from it."""
