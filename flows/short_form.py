"""The pipeline behind a form of seven fields."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from prefect.runtime import flow_run as current_flow_run
from pydantic import Field, WithJsonSchema

from blocks.registered import AnyCluster
from flows.hooks import cancel_if_asked
from flows.own_flow import own_flow
from flows.pretrain import run_to_its_end
from flows.run_file import read_run_file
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


def read_pasted(run_file: str, given: Sequence[str] = ()) -> RunSettings:
    """A form's run file, which may be its text, its path or nothing."""
    text = run_file.strip()
    if "\n" not in text and ": " not in text:
        return read_run_file(Path(text).expanduser() if text else None, given)[0]
    with TemporaryDirectory() as folder:
        (pasted := Path(folder, "run_file")).write_text(run_file, encoding="utf-8")
        try:
            return read_run_file(pasted, given, beside=Path())[0]
        except Mistake as error:
            raise Mistake(str(error).replace(f"{folder}/", ""), error.cause) from None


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
        cluster: Where the jobs run.
        name: Names the run, in place of Run Name. A new name trains a new model, and the same one carries on.
        data: Paths on the cluster or addresses, one on each line. Empty: the run file's, or the sample.
        recipe: The model and how it is trained. Without a run file, tiny. Any other needs data.
        nodes: How many nodes train. 0: the run file's, or 2.
        steps: The step at which training ends. 0: the run file's, or the recipe's.
        run_file: Any other settings. Paste a run file, or give its path on the machine that runs the flow.
    """
    return run_to_its_end(settings_of(name, data, recipe, nodes, steps, run_file), cluster)
