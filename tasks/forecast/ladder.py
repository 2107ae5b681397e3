"""The small runs of a forecast: the run itself, shrunk, with the same tokens for each parameter."""

import math
from dataclasses import dataclass
from typing import Any

from blocks.parsing import parse_settings
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.recipe import ModelShape
from tasks.recipes.files import load_recipe
from tasks.recipes.rules import DEMO, HIGHEST_RATE
from tasks.recipes.shapes import size_of
from tasks.runs.grid import members_of
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.stages import STAGES
from tasks.train.forecast import forecast_key, sweep_name
from tasks.train.plan import Training
from tasks.train.resolve import resolve

POINTS = 10
"""Each run validates so many times, at the same shares of its length."""
_SMALLEST = 1e-3
"""The largest run has at least this share of the run's own compute, outside the embeddings."""
_FEWEST_STEPS = 20
_PASSED_ON = {
    *("engine", "seed", "weights", "aux_loss", "precision", "compile", "python", "image", "overrides"),
    *("gpu_memory_gb", "gpu_tflops", "allow_sockets", "numa_binding", "processes_per_node"),
}


@dataclass(frozen=True)
class Rung:
    train: dict[str, Any]
    parameters: int
    """Those in the blocks that a token uses."""
    tokens: int
    flops: float


@dataclass(frozen=True)
class Ladder:
    sweep: RunSettings
    rungs: dict[str, Rung]
    """By their runs' names, the smallest first."""
    target: Rung
    key: str
    steps: int


def ladder_of(run: Run) -> Ladder:
    """`run` may be a dry one."""
    settings, training = run.settings, resolve(run)
    _refuse_other_runs(settings, training)
    vocabulary = {"vocab_size": settings.data.vocab_size or training.recipe.model.vocab_size}
    target = _rung({}, training.recipe.model.model_copy(update=vocabulary), training.tokens)
    top, rungs = 0.25, list[Rung]()
    while not rungs or sum(each.flops for each in rungs) > settings.forecast.share * target.flops:
        # Compute grows with the square of the size.
        sizes = [math.sqrt(top / 2**number) for number in reversed(range(settings.forecast.runs))]
        rungs, top = [_shrunk(training, target, size, vocabulary) for size in sizes], 0.9 * top
        if top < _SMALLEST * settings.forecast.share or len({each.parameters for each in rungs}) < len(rungs):
            raise _too_small()
    if rungs[0].train["max_steps"] < _FEWEST_STEPS:
        raise _too_small()
    sweep = _sweep(settings, rungs)
    names = [member.name for member in members_of(sweep)]
    return Ladder(
        sweep,
        dict(zip(names, rungs, strict=True)),
        target,
        forecast_key(training.recipe),
        training.steps_in_time(),
    )


def _too_small() -> Mistake:
    return Mistake(
        "forecast: this run is too small to be shrunk into a ladder. Raise forecast.share, or just train it."
    )


def _refuse_other_runs(settings: RunSettings, training: Training) -> None:
    train = settings.train
    reasons = {
        "starts from trained weights": train.init_from or train.resume_from,
        "is a sweep": settings.sweep.vary,
        "has no recipe to shrink": not training.engine.follows_recipe,
        "has a transformers config, and no train.model.architecture": training.recipe.model.config,
        "has its length in epochs; use train.max_tokens": training.epochs,
        "has no validation loss": settings.data.source == "synthetic" or not training.recipe.split[1],
    }
    if reason := next((text for text, holds in reasons.items() if holds), ""):
        raise Mistake(f"forecast: this run {reason}.")


def _rung(train: dict[str, Any], shape: ModelShape, tokens: int) -> Rung:
    size = size_of(shape)
    return Rung(train, _active(shape), tokens, float(size.flops_per_token) * tokens)


def _active(shape: ModelShape) -> int:
    counted = size_of(shape).parameters
    return counted.in_blocks - counted.idle


def _smaller_shape(shape: ModelShape, size: float) -> ModelShape:
    """Depth and width shrink alike. The feed-forward layer makes up for what rounding them leaves."""
    layers = max(min(2, shape.layers), round(shape.layers * size ** (1 / 3)))
    narrower = math.sqrt(size * shape.layers / layers)
    step = 64 if shape.hidden * narrower >= 512 else 16 if shape.hidden * narrower >= 64 else 8
    hidden = step * max(1, round(shape.hidden * narrower / step))
    # The widest heads, up to the run's own, that divide it.
    heads = next(
        n for n in range(1, hidden) if hidden % (4 * n) == 0 and hidden // n <= max(4, shape.head_width)
    )
    groups = math.gcd(heads, shape.heads // shape.kv_heads)
    sizes = {"layers": layers, "hidden": hidden, "heads": heads, "kv_heads": heads // groups, "head_dim": 0}
    without, one = (_active(shape.model_copy(update=sizes | {"ffn": ffn})) for ffn in (1, 2))
    ffn = (size * _active(shape) - without) / (one - without)
    return shape.model_copy(update=sizes | {"ffn": (step // 4) * max(1, round(ffn / (step // 4)))})


def _shrunk(training: Training, target: Rung, size: float, vocabulary: dict[str, int]) -> Rung:
    """The batch and the rate follow from the run's own by the rule of OLMo's ladder."""
    recipe, settings, optimizer = training.recipe, training.settings, training.recipe.optimizer
    shape = _smaller_shape(recipe.model, size)
    size, steps = _active(shape) / target.parameters, training.steps_in_time()
    per_node = settings.processes_per_node or training.gpus_per_node or 1
    batch = max(per_node, round(recipe.global_batch_size * size ** (2 / 3)))
    nodes = max(1, min(round(settings.nodes * size), batch // per_node))
    batch -= batch % (nodes * per_node)
    own_steps = POINTS * max(1, round(size * target.tokens / (batch * shape.context) / POINTS))

    def scaled(step: int) -> int:
        return step and max(1, round(step * own_steps / steps))

    rate = min(optimizer.lr * size ** (-1 / 3), max(optimizer.lr, HIGHEST_RATE))
    curve = {
        name: scaled(min(steps, getattr(optimizer, name))) for name in ("warmup_steps", "cooldown_steps")
    }
    unscaled = optimizer.model_dump(include=set(type(settings.optimizer).model_fields) - {"decay_steps"})
    train = settings.model_dump(mode="json", include=_PASSED_ON, exclude_defaults=True) | {
        "recipe": DEMO,
        "model": shape.model_dump(exclude={"config"}),
        "optimizer": unscaled | curve | {"lr": float(f"{rate:.3g}")},
        "phases": [
            each.model_dump(mode="json") | {"from_step": scaled(each.from_step)} for each in settings.phases
        ],
        **recipe.model_dump(include={"document_masking", "split"}),
        "z_loss": float(recipe.z_loss),
        "nodes": nodes,
        "global_batch_size": batch,
        "micro_batch_size": 1 if settings.engine != "torch" else max(1, 8192 // shape.context),
        "max_steps": own_steps,
        "validate_every": own_steps // POINTS,
        # The same held-out sequences as the run's, counted in the demo's batches.
        "validation_batches": -(
            -recipe.validation_sequences * shape.context // load_recipe(DEMO).tokens_per_step
        ),
        "checkpoint_every": "30m",
        "keep_checkpoints": 1,
        "save_best": False,
    }
    return _rung(train, shape.model_copy(update=vocabulary), own_steps * batch * shape.context)


def _sweep(settings: RunSettings, rungs: list[Rung]) -> RunSettings:
    shared = settings.model_dump(
        mode="json", exclude_unset=True, include={"data", "validation", "secrets", "retries"}
    )
    stages = {*settings.stages, "download", "extract", "tokenize", "train"} & set(
        STAGES[: STAGES.index("train") + 1]
    )
    resources = settings.model_dump(mode="json", exclude_unset=True).get("resources", {})
    # A ladder for other settings or data has runs of its own.
    labels = [
        f"{number}-{fingerprint(each.train, settings.data)[:6]}" for number, each in enumerate(rungs, 1)
    ]
    grid = {"vary": {"train": [each.train for each in rungs]}, "labels": labels}
    keys = {
        "name": sweep_name(settings.name),
        "stages": sorted(stages),
        "train": rungs[-1].train,
        "sweep": grid,
    }
    keys["data"] = shared.get("data", {"source": "sample"})
    return parse_settings(RunSettings, shared | keys | {"resources": resources}, "forecast")
