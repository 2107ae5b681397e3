"""The train stage."""

from jobs.contract.data import Corpus
from jobs.contract.train import TrainedModel
from tasks.runtime.run import Run


def train(run: Run, corpus: Corpus, health: object | None) -> TrainedModel:
    """Train the model, healing around lost nodes, hangs, preemption and time limits."""
    raise NotImplementedError
