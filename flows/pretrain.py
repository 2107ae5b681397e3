"""The `pretrain` and `sweep` flows. `python -m flows.pretrain` is the command of the same name."""

if __name__ == "__main__":
    # Ahead of the imports, so that a bad setting is refused before Prefect has loaded.
    from flows.cli import main

    main("pretrain")

from collections.abc import Callable
from typing import Annotated, Any, ParamSpec

from prefect import Flow
from pydantic import WithJsonSchema

from blocks.registered import AnyCluster, as_block
from blocks.settings import ClusterSettings
from flows.hooks import cancel_jobs, cluster_of, named_after_run, remember_for_cancel, with_grid
from flows.own_flow import ending, own_flow
from flows.pipeline import run_pipeline
from jobs.contract.data import DataSettings
from jobs.contract.errors import Mistake
from tasks.reporting.summary import facts_of, warnings_of
from tasks.settings import RunSettings, SweepSettings

# Empty rather than `RunSettings()`, whose name would be filled into the form before the data is chosen.
_DEFAULTS: Any = {}
# A form with a field for every setting is 20,000 pixels tall. Programs may still send the sections.
_AS_TEXT = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}]})
P = ParamSpec("P")


def _flow(name: str) -> Callable[[Callable[P, dict[str, Any]]], Flow[P, dict[str, Any]]]:
    return own_flow(name, flow_run_name=named_after_run, on_cancellation=[cancel_jobs])


def run_to_its_end(settings: RunSettings, cluster: ClusterSettings | None) -> dict[str, Any]:
    """The body of each flow that runs the pipeline."""
    remember_for_cancel(settings.name, chosen := cluster_of(settings, cluster))
    state = run_pipeline(settings, chosen, _as_subflow)
    facts = facts_of(state)
    if "cached" in facts:
        return ending(state.summary(), facts["cached"].text, "Cached")
    if state.runs:
        best = f" The best is {facts['best'].text}." if "best" in facts else ""
        return ending(state.summary(), f"All {len(state.runs)} runs are done.{best}")
    keys = ["loss", "held_out_loss", "goodput", *(["nodes"] if warnings_of(state) else [])]
    told = [facts[key] for key in keys if key in facts]
    return ending(state.summary(), " ".join(f"{fact.label}: {fact.text}." for fact in told))


@_flow("pretrain")
def pretrain(cluster: AnyCluster | None = None, settings: RunSettings = _DEFAULTS) -> dict[str, Any]:
    """Validate the nodes, prepare the data, and train, convert, evaluate and export a language model.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        settings: The same as a run file. Its Name names the run, whatever Run Name says, and the same name
            carries on where it stopped.
    """
    settings = RunSettings.model_validate(settings)
    return run_to_its_end(settings, cluster)


@_flow("sweep")
def sweep(
    cluster: AnyCluster | None = None,
    grid: Annotated[str | SweepSettings, _AS_TEXT] = "",
    settings: Annotated[str | RunSettings, _AS_TEXT] = "",
) -> dict[str, Any]:
    """Run the pipeline for each combination of some settings' values, each as a subflow.

    Args:
        cluster: Where the jobs run. Without one, the mock in ./runs.
        grid: The values to try for each key, such as {train.optimizer.lr: [3e-4, 6e-4]}.
        settings: What the runs share. Paste a run file, or give its path. Starting it again carries on.
    """
    settings = with_grid(settings, grid)
    if not settings.sweep.vary:
        raise Mistake("A sweep needs values to try, such as {train.optimizer.lr: [3e-4, 6e-4]}.")
    return run_to_its_end(settings, cluster)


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
    return run_to_its_end(settings, cluster)
