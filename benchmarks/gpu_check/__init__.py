"""Checks and benchmarks of the torch engine on one GPU. `__main__` lists the parts."""
