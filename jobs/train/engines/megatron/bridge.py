"""Joins the session to a loop that runs on Megatron Core: its data, its optimizer and its numbers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.train.checkpoints.saving import Writer
from jobs.train.engines.megatron.forward import Forward, SplitModel
from jobs.train.engines.megatron.samples import Samples
from jobs.train.model.first_weights import require_same_logits, weights_to_start_from
from jobs.train.session import StepShares, TrainingSession


class Bridge:
    """The loop calls `begin`, and then the two hooks around each step."""

    def __init__(self, session: TrainingSession) -> None:
        self.job, self.start = session.job, session.standing.path
        """`start` is the checkpoint to load, or empty."""
        self._session = session
        self.first_weights = weights_to_start_from(self.job, bool(self.start))
        self.forward = Forward(self.job)

    def fit_to(self, transformer_engine: bool) -> None:
        """Refuse what can't be done without Transformer Engine, and say what is done differently."""
        self.forward.packs_documents = transformer_engine
        if transformer_engine:
            return
        if self.job.settings.precision == "fp8":
            raise Mistake("train.precision: fp8 needs Transformer Engine. Install it, or choose bf16.")
        if self._session.world.leads:
            without = ", and sequences aren't split" if self.job.settings.sequence_parallel else ""
            emit("note", text=f"Transformer Engine isn't installed, so the layers are far slower{without}.")

    def samples(self, consumed: int = 0, masked: bool = False) -> Samples:
        """The training data, numbered so that this attempt's first sample is number `consumed`."""
        done = self._session.standing.step * self.job.recipe.global_batch_size
        return Samples(self._session.sequences, done - consumed, masked, self.forward.eod_id)

    def begin(self, step: int, chunks: Sequence[Any], writer: Writer) -> None:
        """The engine has built its model, and stands at `step`."""
        # Megatron starts afresh, with only a warning, when it can't make sense of a folder.
        if step != (wanted := self._session.standing.step):
            raise Mistake(f"{self.start} holds step {wanted}, but the engine loaded step {step}.")
        model = SplitModel(chunks, self.job, self.forward)
        if self.first_weights:
            require_same_logits(self.job, self.first_weights, model.logits)
        self._session.begin(model, writer)

    def before_step(self, parameter_groups: Iterable[dict[str, Any]]) -> None:
        """Set the optimizer by the recipe. An engine would take these from the checkpoint, even in a fork."""
        optimizer = self.job.recipe.optimizer
        for group in parameter_groups:
            # NeMo puts `pre_` before the name of the factor that spares biases and norms.
            decays = group["wd_mult" if "wd_mult" in group else "pre_wd_mult"]
            group["lr"] = optimizer.rate(self._session.standing.step + 1)
            group["weight_decay"] = optimizer.weight_decay * decays
            group["betas"], group["eps"] = (optimizer.beta1, optimizer.beta2), optimizer.epsilon
        self._session.before_step()

    def after_step(self, loss: Any, grad_norm: Any) -> bool:
        """Whether training has reached its end. The last rank's numbers count: only its stage has a loss."""
        world = self._session.world
        numbers = [float(loss), float(grad_norm or 0)] if world.rank == world.size - 1 else [0.0, 0.0]
        mean, norm = torch.tensor(numbers, device="cuda")
        return self._session.after_step(StepShares(mean, norm, tokens=1))
