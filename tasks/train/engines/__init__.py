"""The engines that can train, by the name that `train.engine` gives."""

from importlib import import_module

from tasks.train.engines.base import Engine


def engine_named(name: str) -> Engine:
    """Each engine is the `ENGINE` of the module with its name."""
    return import_module(f"{__name__}.{name}").ENGINE
