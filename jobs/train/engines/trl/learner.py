"""The model and the optimizer of a TRL trainer, as the session saves and probes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, GenerationConfig

from jobs.contract.errors import Mistake
from jobs.contract.train import TrainJob
from jobs.train.checkpoints.saving import PROBE_ROWS, PROBE_TOKENS, Probe
from jobs.train.data.sequences import Sequences
from jobs.train.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SCORED_ROWS = 8
"""A reward model gives a row one number, so its probe needs more rows."""


class TrlLearner:
    """Every rank makes the same calls. The trainer has wrapped its model, and made its optimizer."""

    copies, timed_block, losses_are_own = 1, None, False

    def __init__(self, trainer: Any, job: TrainJob, world: World, start: Path, step: int) -> None:
        self._trainer, self._job, self._world = trainer, job, world
        self._model = trainer.model.get_base_model() if job.settings.lora.rank else trainer.model
        # TRL edits the model's own config, as by giving it a padding token.
        self.config = (
            self._model.config if job.settings.trains_a_reward_model else AutoConfig.from_pretrained(start)
        )
        self.config.architectures = [
            next(c for c in type(self._model).__mro__ if not issubclass(c, FSDPModule)).__name__
        ]
        self._stops = GenerationConfig.from_pretrained(start).eos_token_id
        self._parameters = dict(self._model.named_parameters())
        self.state_bytes = sum(
            each.numel() * (12 if each.requires_grad else 4) for each in self._parameters.values()
        )
        self._require_sharding()
        self._give_moments(step)

    def _require_sharding(self) -> None:
        is_asked = self._job.settings.data_parallel == "sharded" and self._world.size > 1
        if is_asked and not any(isinstance(each, DTensor) for each in self._parameters.values()):
            raise Mistake(
                "train.data_parallel is sharded, and TRL has left the model whole. Nothing was trained."
            )

    def _give_moments(self, step: int) -> None:
        """AdamW would make them in its first step, which is too late to load them."""
        count = torch.tensor(float(step), device=self._world.device)
        for parameter in (each for each in self._parameters.values() if each.requires_grad):
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            self._trainer.optimizer.state[parameter] = moments | {"step": count.clone()}

    def state(self) -> dict[str, torch.Tensor]:
        """Under the torch engine's names for the model, so that it converts as that one's does."""
        stored, kept = self._model.state_dict(), self._trainer.optimizer.state
        names = [*self._parameters, *(name for name, _ in self._model.named_buffers() if name in stored)]
        state = {f"model.{name}": stored[name] for name in names}
        for name, parameter in self._parameters.items():
            state |= {f"{each}.{name}": kept[parameter][each] for each in _MOMENTS if parameter in kept}
        return {name: on_our_mesh(tensor, self._world) for name, tensor in state.items()}

    def set_rate(self, rate: float) -> None:
        for group in self._trainer.optimizer.param_groups:
            group["lr"] = rate

    def summed_losses(self, sequences: Sequences, count: int) -> Iterator[torch.Tensor]:
        raise NotImplementedError("TRL measures its own held-out scores.")

    def probe(self, sequences: Sequences) -> Probe | None:
        rows = _SCORED_ROWS if self._job.settings.trains_a_reward_model else PROBE_ROWS
        shape = (rows, min(PROBE_TOKENS, self._job.recipe.model.context))
        ids = torch.randint(self._job.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        with self._evaluating():
            logits = self._trainer.model(input_ids=ids.to(self._world.device), use_cache=False).logits
        return {"input_ids": ids, "logits": logits.float().cpu()} if self._world.leads else None

    def answer(self, prompt: list[int], most_tokens: int) -> str:
        """The likeliest one."""
        ids, tokenizer = torch.tensor([prompt], device=self._world.device), self._trainer.processing_class
        options = {"eos_token_id": self._stops, "pad_token_id": tokenizer.pad_token_id, "use_cache": True}
        with self._evaluating():
            whole = self._trainer.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=most_tokens,
                do_sample=False,
                **options,
            )
        return str(tokenizer.decode(whole[0, len(prompt) :], skip_special_tokens=True))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._trainer.model.eval()
        with torch.no_grad():
            yield
        self.go_on_training()

    def go_on_training(self) -> None:
        self._trainer.model.train()
        # With no backward pass, the gathered weights would stay in place of the shards.
        for module in self._trainer.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def on_our_mesh(tensor: torch.Tensor, world: World) -> torch.Tensor:
    """The same memory. accelerate shards over a mesh of its own, and a save goes by the names of ours."""
    if not isinstance(tensor, DTensor):
        return tensor
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    return DTensor.from_local(tensor.to_local(), world.mesh["shard"], tensor.placements[-1:], **layout)
