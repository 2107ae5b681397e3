"""The recipe of a run that names none, and the values that a new run fits to its own length."""

import math
from typing import Any

from pydantic import BaseModel

from jobs.contract.optimizers import Optimizer
from jobs.contract.recipe import ModelShape, Recipe
from jobs.contract.roles import declaration_of
from jobs.contract.train_settings import AUTO_RECIPE, TrainSettings
from tasks.recipes.files import load_recipe, read_config
from tasks.recipes.shapes import resolve_model, size_of

DEMO, FINETUNE = "tiny", "finetune"
_ALIGNMENT_RATES = {"dpo": 1e-6, "reward": 1e-5, "grpo": 1e-6}
"""For all the weights. TRL's own for a reward model, 1e-4, is what LoRA gets."""
_LORA_FACTOR = 10
"""Adapters start from zero and learn best at about ten times the rate of all the weights."""
_LARGEST_TOY = 4_000_000
"""Parameters in the blocks. Below this, the rule's learning rate would be above the demo's."""
_LONGEST_SHORT_WARMUP = 10
_ENOUGH_STEPS, _MOST_EPOCHS = 100, 3
_SHORT_RUN, _SHORT_RUNS_MOMENTUM = 1000, 0.9

# OLMo-core's ladder, for a model with this many parameters outside its embeddings.
_PARAMETERS, _BATCH_TOKENS, _RATE = 108e6, 2048 * 160, 0.0047 / 2
TOKENS_A_PARAMETER = 20
HIGHEST_RATE = 7e-3
"""The demo's. Models too small for the rule learn best at about this."""
_LARGE_BATCH_TOKENS = 524_288
_MICRO_BATCH_TOKENS = 8192
_VALIDATIONS, _VALIDATION_BATCHES, _VALIDATION_BATCH_TOKENS = 20, 16, 65_536


def named_recipe(settings: TrainSettings, processes: int = 1) -> Recipe:
    """The recipe before the run file's overrides. The rule's batch is a multiple of `processes`."""
    if settings.recipe != AUTO_RECIPE:
        return load_recipe(settings.recipe)
    if settings.engine == "trl":
        recipe = load_recipe(FINETUNE)
        optimizer = recipe.optimizer.model_copy(update={"lr": _ALIGNMENT_RATES[settings.trl.method]})
        return recipe.model_copy(update={"optimizer": optimizer, "split": [0.95, 0.05, 0.0]})
    if settings.init_from:
        return load_recipe(FINETUNE)
    return _for_its_size(settings, processes) or load_recipe(DEMO)


def is_toy(shape: ModelShape) -> bool:
    return _active_parameters(shape) < _LARGEST_TOY


def _active_parameters(shape: ModelShape) -> int:
    counted = size_of(shape).parameters
    return counted.in_blocks - counted.idle


def _for_its_size(settings: TrainSettings, processes: int) -> Recipe | None:
    """None for a model that is as small as the demo's."""
    given = settings.model.model_dump(exclude_none=True)
    demo = load_recipe(DEMO).model
    sizes = {key: given[key] for key in ("layers", "hidden", "ffn") if key in given}
    if not given.get("config") and is_toy(
        _usual_shape(demo.model_dump(include={"layers", "hidden"}) | sizes)
    ):
        return None
    usual = ModelShape(context=_usual_context(given)) if given.get("config") else _usual_shape(given)
    if is_toy(resolve_model(usual, given)):
        return None
    return by_the_rule(settings, usual, processes)


def by_the_rule(settings: TrainSettings, usual: ModelShape, processes: int = 1) -> Recipe:
    """The recipe for a model of the `usual` shape under the run's overrides."""
    shape = resolve_model(usual, settings.model.model_dump(exclude_none=True))
    parameters, context = _active_parameters(shape), shape.context
    batch = 2 ** max(0, round(math.log2(rule_batch_tokens(parameters) / context)))
    batch = -(-batch // processes) * processes
    tokens = (settings.global_batch_size or batch) * context
    # A batch that is chosen far below the rule's has noisier gradients, and takes a lower rate.
    chosen_smaller = min(1.0, (settings.global_batch_size or batch) / batch)
    steps = math.ceil(TOKENS_A_PARAMETER * parameters / tokens)
    length = settings.max_steps or settings.max_tokens // tokens or steps
    return Recipe(
        model=usual,
        optimizer=Optimizer(
            lr=float(f"{rule_rate(parameters) * math.sqrt(chosen_smaller):.2g}"),
            warmup_steps=math.ceil(parameters / tokens),
            beta2=rule_beta2(tokens),
            **({"schedule": "wsd", "min_lr_ratio": 0} if _takes_wsd(settings) else {}),
        ),
        global_batch_size=batch,
        micro_batch_size=max(1, _MICRO_BATCH_TOKENS // context),
        max_steps=steps,
        split=[990, 5, 5],
        validate_every=rule_validate_every(length),
        validation_batches=_VALIDATION_BATCHES,
        validation_batch_tokens=_VALIDATION_BATCH_TOKENS,
    )


def rule_batch_tokens(parameters: float) -> float:
    return float(_BATCH_TOKENS * (parameters / _PARAMETERS) ** (2 / 3))


def rule_rate(parameters: float) -> float:
    return float(_RATE * (parameters / _PARAMETERS) ** (-1 / 3))


def rule_beta2(batch_tokens: float) -> float:
    return 0.95 if batch_tokens >= _LARGE_BATCH_TOKENS else 0.99


def rule_validate_every(steps: int) -> int:
    return min(2000, max(50, steps // _VALIDATIONS))


def _takes_wsd(settings: TrainSettings) -> bool:
    """An engine that is alone in its family has the family's name."""
    return settings.engine in declaration_of(Optimizer.model_fields["schedule"]).engines


def _usual_shape(given: dict[str, Any]) -> ModelShape:
    """Llama's proportions, for the sizes that aren't given."""
    hidden = given.get("hidden", ModelShape().hidden)
    width = next((each for each in (128, 64) if hidden % each == 0 and hidden >= 16 * each), 64)
    ffn = 4 * hidden if given.get("architecture") == "gpt" else 256 * math.ceil(8 * hidden / 3 / 256)
    heads = hidden // width if hidden % width == 0 else ModelShape().heads
    layers = given.get("layers", ModelShape().layers)
    return ModelShape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        ffn=given.get("ffn", ffn),
        context=_usual_context(given),
    )


def _usual_context(given: dict[str, Any]) -> int:
    config = read_config(named) if isinstance(named := given.get("config"), str | dict) and named else {}
    longest = config.get("max_position_embeddings") or config.get("n_positions")
    return min(2048, longest) if isinstance(longest, int) and longest > 1 else 2048


class Fitted(BaseModel):
    """What a run chose as it began, in place of its recipe's values. It keeps them when it is extended.

    A run of release 0.1.0 chose nothing.
    """

    optimizer: dict[str, int | float] = {}
    validation_batch_tokens: int = 0
    global_batch_size: int = 0
    epochs: int = 0
    """These two are 0 unless a small set was given a smaller batch, or more than one epoch."""


def fitted_warmup(warmup: int, steps: int) -> int:
    """A recipe's warm-up, or a tenth of the run where it would take up most of it."""
    outlasts = warmup >= steps or warmup > max(_LONGEST_SHORT_WARMUP, steps // 2)
    return max(1, steps // 10) if outlasts else warmup


def fitted_momentum(optimizer: Optimizer, steps: int) -> float:
    """Muon's usual momentum remembers 20 steps, which is too long a share of a short run."""
    is_usual = optimizer.name == "muon" and optimizer.momentum == Optimizer().momentum
    return _SHORT_RUNS_MOMENTUM if is_usual and steps < _SHORT_RUN else optimizer.momentum


def fitted_to_small_set(sequences: int, batch: int, epochs: float) -> tuple[int, int]:
    """The batch and the epochs with which fine-tuning takes enough steps. 0 where the usual one does.

    `epochs` are the user's, or 0.
    """
    more = 0 if epochs else min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS * batch / sequences))
    smaller = max(1, int((epochs or more) * sequences / _ENOUGH_STEPS))
    return smaller if smaller < batch else 0, more if more > 1 else 0


def is_fine_tuning(settings: TrainSettings) -> bool:
    """Whether its recipe is `finetune`, named or not."""
    return settings.recipe == FINETUNE or (settings.recipe == AUTO_RECIPE and bool(settings.init_from))


def fitted_rate(settings: TrainSettings, rate: float) -> float:
    """`finetune`'s rate is for all the weights."""
    return float(f"{_LORA_FACTOR * rate:.6g}") if settings.lora.rank and is_fine_tuning(settings) else rate
