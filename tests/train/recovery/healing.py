"""Real training through the stage, and a run that nothing disturbs to compare it with."""

from contextlib import contextmanager

import pytest

from blocks.mock.settings import MockSettings
from tasks.lineage.training_state import training_ledger
from tasks.runs.opening import open_run
from tasks.settings import RunSettings
from tasks.train.stage import train
from tests.train.samples import small_training


@contextmanager
def opened(cluster, resources=None, stages=("train",), **settings):
    training = small_training(
        **{
            "max_steps": 60,
            "checkpoint_every": 8,
            "global_batch_size": 8,
            "micro_batch_size": 8,
            "optimizer": {"lr": 0.01},
        }
        | settings
    )
    shared = {"name": "run", "stages": list(stages), "data": {"source": "synthetic"}}
    run_settings = RunSettings(train=training, resources={"train": resources or {}}, **shared)
    with open_run(run_settings, cluster, stages=[train]) as run:
        yield run


@pytest.fixture(scope="session")
def mock(tmp_path_factory, preloaded_python):
    return lambda **keys: MockSettings(
        workdir=str(tmp_path_factory.mktemp("runs")), python=preloaded_python, **keys
    )


@pytest.fixture(scope="session")
def undisturbed(mock, corpus):
    with opened(mock()) as run:
        return train(run, corpus, None)


def nodes_of_attempts(run):
    ledger = training_ledger(run)
    return [ledger.outcome(attempt.number).endings[0].nodes for attempt in ledger.attempts()]
