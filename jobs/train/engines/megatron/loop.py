"""Megatron Core's own training loop, with our data, and our session between its steps."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from megatron.core import optimizer as optimizers
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.core.optimizer import optimizer
from megatron.training import training
from megatron.training.callbacks import CallbackManager
from megatron.training.losses import build_loss_func

from jobs.contract.engines import MegatronJob
from jobs.contract.errors import Mistake
from jobs.train.checkpoints.saving import Written
from jobs.train.engines.megatron.arguments import configure, fitted, has_transformer_engine
from jobs.train.engines.megatron.bridge import Bridge
from jobs.train.engines.megatron.first_weights import load_first_weights
from jobs.train.engines.megatron.forward import Forward, own_share
from jobs.train.engines.megatron.z_loss import add_z_loss


def train(bridge: Bridge) -> None:
    bridge.fit_to(has_transformer_engine())
    if bridge.job.recipe.optimizer.name == "muon" and not _has_muon():
        raise Mistake(
            "Megatron can't import its Muon. It needs NVIDIA's Emerging-Optimizers in train.python or "
            "train.image, and for megatron-core 0.21 a commit that is newer than release 0.3.0."
        )
    load = {"load": bridge.start or None}
    config = configure(fitted(cast(MegatronJob, bridge.job).flags) | load)
    hooks = _MegatronHooks(bridge, config)
    # Its callbacks fire before it has counted a step, so they can't save. This is called after.
    training.checkpoint_and_decide_exit = hooks.decide
    # It would run `make` for its own data sets, which aren't used, and the wheel has no Makefile.
    dataset_utils.compile_helpers = lambda: None
    _allow_another_rate()
    forward = partial(_forward, bridge.forward, build_loss_func(config))

    def data_sets(sizes: Any, vp_stage: int | None = None) -> tuple[Any, None, None]:
        return bridge.samples(consumed=hooks.context.train_state.consumed_train_samples), None, None

    data_sets.is_distributed = True  # type: ignore[attr-defined]  # Every rank reads for itself.
    # It leaves by `sys.exit`. Whether it reached the end is told by the session's result.
    with suppress(SystemExit):
        training.pretrain(config, data_sets, ModelType.encoder_or_decoder, forward, callbacks=hooks.callbacks)


def _has_muon() -> bool:
    return bool(getattr(optimizers, "HAVE_EMERGING_OPTIMIZERS", False))


def _allow_another_rate() -> None:
    """It matches saved parameter groups by their learning rates too, and a fork may have a lower one."""
    value_of = optimizer.get_param_group_identifier_value
    optimizer.get_param_group_identifier_value = lambda group, key: (
        None if key in ("max_lr", "min_lr") else value_of(group, key)
    )


def _forward(
    forward: Forward, loss: Callable[..., Any], batches: Any, model: Any
) -> tuple[Any, Callable[..., Any]]:
    batch = own_share(next(batches))
    return forward(model, batch), partial(loss, batch["loss_mask"], model=model)


class _MegatronHooks:
    def __init__(self, bridge: Bridge, config: Any) -> None:
        self._bridge, self._config = bridge, config
        self.callbacks = CallbackManager()
        self.context = self.callbacks.callback_context
        self.callbacks.register("on_train_start", self._begin)
        self.callbacks.register(
            "on_train_step_start", lambda now: bridge.before_step(now.optimizer.param_groups)
        )

    def decide(self, *state: Any, callback_manager: Any) -> bool:
        """Whether to stop."""
        model, adam, scheduler, step, operations, saving, _ = state
        self._save = partial(
            training.save_checkpoint_and_time, step, model, adam, scheduler, operations, saving
        )
        return self._bridge.after_step(self.context.loss_dict.get("lm loss"), self.context.grad_norm)

    def write(self, folder: Path, written: Written) -> None:
        # Each checkpoint is a whole --save folder, which Megatron's own tools can --load.
        self._config.checkpoint.save = str(folder)
        self._save()
        self._config.checkpoint.save = None
        written()

    def flush(self) -> None:
        """There is nothing to wait for, since this engine's saves have ended when they return."""

    def _begin(self, context: Any) -> None:
        job = self._bridge.job
        if weights := self._bridge.first_weights:
            load_first_weights(context.model, job, weights)
            context.optimizer.reload_model_params()
        if job.recipe.z_loss:
            add_z_loss(context.model, job.recipe.z_loss)
        self._bridge.begin(context.train_state.iteration, context.model, self)
