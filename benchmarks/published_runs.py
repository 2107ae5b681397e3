"""What `plan` chooses for the compute of some published runs, beside what their makers chose.

python -m benchmarks.published_runs
"""

from typing import Any, NamedTuple

from blocks.slurm.settings import SlurmSettings
from flows.planning import plan_of
from tasks.planning.capacity import PlanRequest
from tasks.planning.summary import in_short
from tasks.settings import RunSettings
from tasks.train import estimates


class Published(NamedTuple):
    parameters: float
    tokens: float
    layers: int
    hidden: int
    batch_tokens: float
    """The last, where it grew."""
    lr: float


RUNS = {
    "Chinchilla": Published(70e9, 1.4e12, 80, 8192, 3e6, 1e-4),
    "GPT-3": Published(175e9, 300e9, 96, 12288, 3.2e6, 6e-5),
    "Llama 3 405B": Published(405e9, 15.6e12, 126, 16384, 16e6, 8e-5),
    "OLMo 3 7B": Published(7.3e9, 5e12, 32, 4096, 4.2e6, 3e-4),
}
_CLUSTER = SlurmSettings.model_validate({"workdir": "/fsx", "gpus_per_node": 8, "ssh": {"host": "login"}})
_GPUS, _GOODPUT = 2048, 0.95


def plan_for(run: Published, parameters: int = 0) -> dict[str, Any]:
    """The budget is the H100-hours that do 6 x parameters x tokens operations, at the plan's MFU."""
    rate = estimates.ASSUMED_TFLOPS * 1e12 * estimates.DENSE_MFU * _GOODPUT
    request = PlanRequest(
        gpus=_GPUS, gpu_hours=6 * run.parameters * run.tokens / rate / 3600, parameters=parameters
    )
    return dict(plan_of(request, RunSettings(), _CLUSTER)[0]["plan"])


def _row(name: str, run: Published) -> str:
    sizes = map(in_short, (run.parameters, run.tokens))
    cells = [name, *sizes, f"{run.layers} x {run.hidden:,}", in_short(run.batch_tokens), f"{run.lr:.1e}"]
    return f"| {' | '.join(cells)} |"


def _as_published(plan: dict[str, Any]) -> Published:
    sizes = (plan[name] for name in ("parameters", "tokens", "layers", "hidden"))
    return Published._make([*sizes, plan["global_batch_size"] * plan["context"], plan["lr"]])


def main() -> None:
    for name, run in RUNS.items():
        print(_row(name, run))
        print(_row("`plan`", _as_published(plan_for(run))))
        print(_row("`plan`, at that size", _as_published(plan_for(run, round(run.parameters)))))


if __name__ == "__main__":
    main()
