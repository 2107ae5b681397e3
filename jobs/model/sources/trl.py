"""The trl engine saves its checkpoints as the torch engine does."""

from jobs.model.sources.torch import open_source

__all__ = ["open_source"]
