"""Restarting in place: an agent on each node outlives its workers, and starts them again."""
