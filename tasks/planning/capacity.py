"""What a budget buys: so many GPUs, for so long, of which some time is lost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pydantic import Field, field_validator

from blocks.gpus import Gpu
from blocks.job import Resources
from blocks.platforms import gpu_of
from blocks.settings import ClusterSettings
from jobs.contract.errors import Mistake
from jobs.contract.pace import GPU_SECONDS_A_FAILURE
from jobs.contract.settings import Settings
from jobs.contract.train_settings import TokenCount
from tasks.settings import BudgetSettings, RunSettings

_DAY = 86400
_USUAL_DAYS = 10
_FEWEST = 100_000
_STEPPING_SHARE = 0.96
"""The rest goes to saves, validation, the data's jobs and the budget's slack."""
_RESTART_SECONDS, _ONE_OFF_SECONDS = 600, 900
"""What a failure costs with the steps that it loses, and what the start and the later stages do."""


class PlanRequest(Settings):
    """What there is to spend, and what is fixed."""

    gpus: int = Field(0, ge=0, le=1 << 20, description="How many GPUs there are, spares included.")
    days: float = Field(0, ge=0, le=3650, description="For how long.")
    gpu_hours: float = Field(0, ge=0, le=1e10, description="The budget in GPU-hours.")
    cost: float = Field(
        0, ge=0, le=1e11, description="The budget in money, at the cluster's node_hour_price."
    )
    parameters: TokenCount = Field(0, ge=0, description="Fix the model's size, such as 7B.")
    tokens: TokenCount = Field(0, ge=0, description="Fix the run's length, such as 300B.")
    data_tokens: TokenCount = Field(
        0, ge=0, description="How many tokens the data has, where that can't be seen."
    )

    @field_validator("parameters", "tokens", "data_tokens")
    @classmethod
    def _has_its_unit(cls, count: int) -> int:
        if 0 < count < _FEWEST:
            raise ValueError(f"{count:,} is too few. Add the unit, as in {count}B")
        return count


@dataclass(frozen=True)
class Capacity:
    nodes: int
    """Those that train."""
    spares: int
    gpus_per_node: int
    price: float
    budget: BudgetSettings
    max_time: float = 0
    gpu: Gpu | None = None
    """The cluster's, if its file tells."""
    notes: tuple[str, ...] = ()
    """Why it is less than was asked for."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def goodput(self) -> float:
        return _STEPPING_SHARE / (1 + self.gpus * _RESTART_SECONDS / GPU_SECONDS_A_FAILURE)

    @property
    def stepping_seconds(self) -> float:
        """How long the budget lets it take steps that are kept."""
        hourly = self.spent_in(3600)
        hours = min((limit / hourly[name] for name, limit in self.budget.limits.items()), default=math.inf)
        paid = max(3600 * hours - _ONE_OFF_SECONDS, 3600 * hours * 3 / 4) * self.goodput
        return min(paid, _STEPPING_SHARE * (self.max_time or math.inf))

    def duration(self, stepping_seconds: float) -> float:
        """The reverse of `stepping_seconds`."""
        seconds = stepping_seconds / self.goodput
        return seconds + min(_ONE_OFF_SECONDS, seconds / 3)

    def spent_in(self, seconds: float) -> dict[str, float]:
        hours = (self.nodes + self.spares) * seconds / 3600
        return {"node_hours": hours, "gpu_hours": hours * self.gpus_per_node, "cost": hours * self.price}


def capacity_of(request: PlanRequest, settings: RunSettings, cluster: ClusterSettings) -> Capacity:
    """A limit of the request's takes the place of the run file's in the same unit. The others still hold."""
    resources = cluster.overridden_by(settings.resources.get("train", Resources()))
    if not (per_node := resources.gpus_per_node or cluster.simulated_gpus):
        raise Mistake("plan: the cluster file has no gpus_per_node, so there is nothing to plan for.")
    asked = request.model_dump(include={"gpu_hours", "cost"}, exclude_defaults=True)
    replaced = {*asked, *["gpu_hours"] * bool(request.days)}
    kept = {name: limit for name, limit in settings.budget.limits.items() if name not in replaced}
    limits = kept | asked
    if limits.get("cost") and not cluster.node_hour_price:
        raise Mistake("plan: a cost needs --cluster, and a node_hour_price in that file.")
    gpus = request.gpus or per_node * _nodes(request, settings, cluster, limits, per_node)
    per_node, spares = min(per_node, gpus), settings.train.spares
    if (nodes := gpus // per_node) <= spares:
        raise Mistake(f"plan: {gpus:,} GPUs leave no node to train on beside train.spares ({spares}).")
    if request.days:
        limits["gpu_hours"] = min(limits.get("gpu_hours") or math.inf, 24 * request.days * nodes * per_node)
    budget = BudgetSettings(**{name: limit for name, limit in limits.items() if limit})
    price, gpu = cluster.node_hour_price, gpu_of(cluster, resources)
    capacity = Capacity(nodes - spares, spares, per_node, price, budget, settings.train.max_time, gpu)
    return replace(capacity, notes=tuple(_why_less(capacity, gpus, kept if replaced else {})))


def _why_less(capacity: Capacity, gpus: int, kept: dict[str, float]) -> Iterator[str]:
    """`kept` are the run file's limits that stand beside the request's."""
    if unused := gpus % capacity.gpus_per_node:
        yield f"A job takes whole nodes, so {unused} of the {gpus:,} stay unused."
    hours = {name: limit / capacity.spent_in(3600)[name] for name, limit in capacity.budget.limits.items()}
    if capacity.stepping_seconds < replace(capacity, max_time=0).stepping_seconds:
        yield "The run file's train.max_time is the tighter limit. Remove it to use the whole budget."
    elif kept and (tightest := min(hours, key=hours.__getitem__)) in kept:
        yield f"The run file's budget.{tightest} is the tighter limit. Remove it to plan for more."


def _nodes(
    request: PlanRequest,
    settings: RunSettings,
    cluster: ClusterSettings,
    limits: dict[str, float],
    per_node: int,
) -> int:
    """With the spares. Where nobody says, as many as use the budget up in the days that there are."""
    train = settings.train
    if "nodes" in train.model_fields_set:
        return train.nodes + train.spares
    if provision := getattr(cluster, "provision", None):
        return int(provision.nodes)
    an_hour = {"node_hours": 1, "gpu_hours": per_node, "cost": cluster.node_hour_price}
    if not (hours := [limit / an_hour[name] for name, limit in limits.items() if limit]):
        raise Mistake("plan needs --gpus and --days, or --gpu-hours, or --cost.")
    needed = min(hours) * 3600 / (_DAY * (request.days or _USUAL_DAYS))
    return train.spares + (math.ceil(needed) if request.days else 2 ** max(0, math.ceil(math.log2(needed))))
