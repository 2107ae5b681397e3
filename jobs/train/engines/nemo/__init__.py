"""Training with NeMo 2, and with NeMo 1 as its launcher runs it."""
