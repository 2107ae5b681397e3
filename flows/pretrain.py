"""The `pretrain` and `sweep` flows. `python -m flows.pretrain` is the command of the same name."""

if __name__ == "__main__":
    # Ahead of the imports, so that a bad setting is refused before Prefect has loaded.
    from flows.cli import main

    main("pretrain")

from collections.abc import Callable
from typing import Any, ParamSpec

from prefect import Flow

from blocks.registered import AnyCluster, as_block
from blocks.settings import ClusterSettings
from flows.hooks import cancel_jobs, cluster_of, named_after_run, with_grid
from flows.pipeline import run_pipeline
from jobs.contract.data import DataSettings, shown_address
from jobs.contract.errors import Mistake
from tasks.settings import RunSettings, SweepSettings

# Empty rather than `RunSettings()`, whose name would be filled into the form before the data is chosen.
_DEFAULTS: Any = {}
P = ParamSpec("P")


class _Flow(Flow[P, dict[str, Any]]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores and shows, which must not hold an address's password or signature."""
        return dict(_redacted(super().serialize_parameters(parameters)))


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return shown_address(value) if isinstance(value, str) else value


def _flow(name: str) -> Callable[[Callable[P, dict[str, Any]]], Flow[P, dict[str, Any]]]:
    return lambda body: _Flow(
        body, name=name, flow_run_name=named_after_run, on_cancellation=[cancel_jobs], persist_result=False
    )


@_flow("pretrain")
def pretrain(cluster: AnyCluster | None = None, settings: RunSettings = _DEFAULTS) -> dict[str, Any]:
    """Validate the nodes, prepare the data, and train, convert, evaluate and export a language model.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        settings: The same as a run file. Starting the same name again carries on where it stopped.
    """
    settings = RunSettings.model_validate(settings)
    return run_pipeline(settings, cluster_of(settings, cluster), _as_subflow).summary()


@_flow("sweep")
def sweep(
    cluster: AnyCluster | None = None, grid: SweepSettings = _DEFAULTS, settings: RunSettings = _DEFAULTS
) -> dict[str, Any]:
    """Run the pipeline for each combination of some settings' values, each as a subflow.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        grid: The values to try, and how many runs are under way at once.
        settings: What the runs share, the same as a run file. Starting it again carries on.
    """
    settings = with_grid(settings, grid)
    if not settings.sweep.vary:
        raise Mistake("A sweep needs values to try, such as --vary train.optimizer.lr=3e-4,6e-4.")
    return run_pipeline(settings, cluster_of(settings, cluster), _as_subflow).summary()


def flow_for(settings: RunSettings, cluster: ClusterSettings) -> dict[str, Any]:
    """Call the flow that suits these settings."""
    block = as_block(cluster)
    return sweep(block, settings.sweep, settings) if settings.sweep.vary else pretrain(block, settings)


def _as_subflow(settings: RunSettings, cluster: ClusterSettings) -> None:
    flow_for(settings, cluster)


@_flow("prepare-data")
def prepare_data(cluster: AnyCluster | None = None, data: DataSettings = _DEFAULTS) -> dict[str, Any]:
    """Download and tokenize data, which every run in the cluster's workdir can then use.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        data: The same as a run file's `data` section.
    """
    settings = RunSettings.for_data(DataSettings.model_validate(data))
    return run_pipeline(settings, cluster_of(settings, cluster)).summary()
