"""The `pretrain` flow. `python -m flows.pretrain` is the command of the same name."""

if __name__ == "__main__":
    # Ahead of the imports, so that a bad setting is refused before Prefect has loaded.
    from flows.cli import main

    main("pretrain")

from typing import Any

from prefect import flow

from blocks.registered import AnyCluster
from flows.hooks import cancel_jobs, cluster_of, named_after_run
from flows.pipeline import run_pipeline
from jobs.contract.data import DataSettings
from tasks.settings import RunSettings

# Empty rather than `RunSettings()`, whose name would be filled into the form before the data is chosen.
_DEFAULTS: Any = {}


@flow(name="pretrain", flow_run_name=named_after_run, on_cancellation=[cancel_jobs], persist_result=False)
def pretrain(cluster: AnyCluster | None = None, settings: RunSettings = _DEFAULTS) -> dict[str, Any]:
    """Validate the nodes, prepare the data, and train, convert, evaluate and export a language model.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        settings: The same as a run file. Starting the same name again carries on where it stopped.
    """
    settings = RunSettings.model_validate(settings)
    return run_pipeline(settings, cluster_of(settings, cluster)).summary()


@flow(name="prepare-data", flow_run_name=named_after_run, on_cancellation=[cancel_jobs], persist_result=False)
def prepare_data(cluster: AnyCluster | None = None, data: DataSettings = _DEFAULTS) -> dict[str, Any]:
    """Download and tokenize data, which every run in the cluster's workdir can then use.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        data: The same as a run file's `data` section.
    """
    settings = RunSettings.for_data(DataSettings.model_validate(data))
    return run_pipeline(settings, cluster_of(settings, cluster)).summary()
