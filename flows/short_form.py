"""The pipeline behind a form of seven fields."""

import json
from typing import Annotated, Any

from prefect.runtime import flow_run as current_flow_run
from pydantic import Field, WithJsonSchema

from blocks.registered import AnyCluster
from flows.hooks import cancel_if_asked
from flows.own_flow import own_flow
from flows.pretrain import run_to_its_end
from flows.run_file import read_pasted
from jobs.contract.errors import Mistake
from jobs.contract.train_settings import RECIPES
from tasks.settings import RunSettings

_AS_IN_FILE = "as in the run file"
_Recipe = Annotated[str, WithJsonSchema({"type": "string", "enum": [_AS_IN_FILE, *RECIPES]})]
_Count = Annotated[int, Field(ge=0)]


def settings_of(
    name: str, data: str = "", recipe: str = _AS_IN_FILE, nodes: int = 0, steps: int = 0, run_file: str = ""
) -> RunSettings:
    """The form's fields, over its run file."""
    if not name.strip():
        raise Mistake("Give the run a name. The same name carries on, and a new one trains a new model.")
    sources = [line.strip() for line in data.splitlines() if line.strip()]
    fields = {
        "name": name.strip(),
        "data.source": sources[0] if len(sources) == 1 else sources,
        "train.recipe": "" if recipe == _AS_IN_FILE else recipe,
        "train.nodes": nodes,
        "train.max_steps": steps,
    }
    given = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items() if value]
    return read_pasted(run_file, given)


def _run_name() -> str:
    return str(current_flow_run.parameters["name"]).strip() or "unnamed"


def _cancel_jobs(flow: Any, flow_run: Any, state: Any) -> None:
    fields = {key: value for key, value in flow_run.parameters.items() if key != "cluster"}
    cancel_if_asked(flow_run, lambda: settings_of(**fields))


@own_flow("train-a-model", flow_run_name=_run_name, on_cancellation=[_cancel_jobs])
def train_a_model(
    cluster: AnyCluster,
    name: Annotated[str, Field(min_length=1)],
    data: str = "",
    recipe: _Recipe = _AS_IN_FILE,
    nodes: _Count = 0,
    steps: _Count = 0,
    run_file: str = "",
) -> dict[str, Any]:
    """The whole pipeline, from a short form. `pretrain` has a field for every setting.

    Args:
        cluster: Where the jobs run. If you leave the mock here, a cluster that the run file names is used.
        name: Names the run, in place of Run Name. A new name trains a new model, and the same one carries on.
        data: Paths on the cluster or addresses, one on each line. Empty: the run file's, or the sample.
        recipe: The model and how it is trained. Without a run file, tiny. Any other needs data.
        nodes: How many nodes train. 0: the run file's, or 2.
        steps: The step at which training ends. 0: the run file's, or the recipe's.
        run_file: Any other settings. Paste a run file, or give its path on the machine that runs the flow.
    """
    return run_to_its_end(settings_of(name, data, recipe, nodes, steps, run_file), cluster)
