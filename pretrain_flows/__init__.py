"""Pretraining as Prefect tasks, for flows of your own.

    @flow
    def study(cluster):
        with pf.open_run(cluster, {"name": "a"}) as run:
            trained = pf.train(run, pf.tokenize(run, pf.download(run)))
            return pf.evaluate(run, pf.convert(run, trained)).loss

Each stage takes the run and earlier stages' results, and works with `.submit` and `.with_options`.
"""

from importlib.util import find_spec as _find_spec
from pathlib import Path as _Path

# `flows` looks for the other packages that a user's own file may hide, so it must be ours.
_flows = _find_spec("flows")
if (
    _flows
    and _flows.origin
    and _Path(_flows.origin).resolve().parents[1] != _Path(__file__).resolve().parents[1]
):
    raise ImportError(
        f"{_flows.origin} hides pretrain-flows' own package `flows`. "
        "Rename it, or move it into a package of yours."
    )

from flows.composing import (
    convert,
    curate,
    download,
    evaluate,
    export,
    extract,
    forecast,
    job,
    open_run,
    plan,
    provision,
    tokenize,
    train,
    tune,
    validate,
)

# isort: split
from blocks.provision.registered import (
    GcpToolkitProvisioner,
    HyperPodProvisioner,
    NepheleProvisioner,
    ParallelClusterProvisioner,
)
from blocks.registered import KubernetesCluster, MockCluster, SlurmCluster
from jobs.contract.data import Corpus
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from jobs.contract.model import Evaluation, Exported
from jobs.contract.train import Checkpoint, TrainedModel
from jobs.contract.tuning import Tuning
from jobs.contract.validation import Health
from tasks.custom import JobOutput
from tasks.data.stages import Shards
from tasks.model.convert import Model
from tasks.runtime.failures import GaveUp
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.validate.stage import Unfit

__all__ = [
    "Cancelled",
    "Checkpoint",
    "Corpus",
    "Evaluation",
    "Exported",
    "GaveUp",
    "GcpToolkitProvisioner",
    "Health",
    "HyperPodProvisioner",
    "JobOutput",
    "KubernetesCluster",
    "Mistake",
    "MockCluster",
    "Model",
    "NepheleProvisioner",
    "ParallelClusterProvisioner",
    "PretrainError",
    "Run",
    "RunSettings",
    "Shards",
    "SlurmCluster",
    "TrainedModel",
    "Tuning",
    "Unfit",
    "convert",
    "curate",
    "download",
    "evaluate",
    "export",
    "extract",
    "forecast",
    "job",
    "open_run",
    "plan",
    "provision",
    "tokenize",
    "train",
    "tune",
    "validate",
]
