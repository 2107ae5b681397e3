"""`pretrain-flows evaluate`."""

from flows.cli.common import Assignments, Cluster, JsonFlag, Step
from flows.cli.one_checkpoint import conclude, converted
from tasks.model.evaluate import evaluate as evaluate_stage


def evaluate(
    name: Step, /, *, cluster: Cluster = "", assignments: Assignments = (), as_json: JsonFlag = False
) -> None:
    """Convert and measure any kept checkpoint. The run may be training, and is left as it is."""
    with converted(name, cluster, assignments, lambda _: [evaluate_stage]) as (run, model):
        evaluate_stage(run, model)
    conclude(run, as_json)
