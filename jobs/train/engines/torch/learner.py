"""The model and its optimizer, and the three things done with them: learn, measure and probe."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pkgutil import resolve_name

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from jobs.contract.errors import Mistake
from jobs.contract.train import StartingWeights, TrainJob
from jobs.train.by_position import sum_by_position
from jobs.train.data.batches import MicroBatches
from jobs.train.data.chat_rows import IGNORED
from jobs.train.data.order import mix
from jobs.train.model.balancing import is_experts
from jobs.train.model.build import blocks_of, has_recurrent_layers
from jobs.train.model.parallel import Losses, build_parallel
from jobs.train.model.tensor_parallel import join_head_norms
from jobs.train.optim.base import ShardedOptimizer
from jobs.train.world import World

_ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


class Learner:
    def __init__(self, job: TrainJob, world: World, weights: StartingWeights | None = None) -> None:
        self._job, self._world = job, world
        self._module = build_parallel(job, world, weights)
        self.config, self.balancing = self._module.model.config, self._module.balancing
        blocks = [module for module in self._module.model.modules() if isinstance(module, FSDPModule)]
        self.last_block = blocks[-1] if blocks else None
        self._parameters = dict(self._module.named_parameters())
        self.parameter_count = sum(parameter.numel() for parameter in self._parameters.values())
        learning = {name: each for name, each in self._parameters.items() if each.requires_grad}
        optimizer_class = resolve_name(job.optimizer_class)
        self._optimizer: ShardedOptimizer = optimizer_class(
            learning, job.recipe.optimizer, world, self._spared_decay(), self._hidden_matrices()
        )

    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds, sharing memory with the model. A tied weight appears once."""
        stored = self._module.state_dict()
        buffers = {name: buffer for name, buffer in self._module.named_buffers() if name in stored}
        return {name: stored[name] for name in self._parameters} | buffers | self._optimizer.state()

    def labelled_tokens(self, batch: MicroBatches) -> int | torch.Tensor:
        """Count the tokens of the whole step that have a loss.

        A count of chats' tokens stays on the device.
        """
        if not self._job.corpus.shard_rows:
            return self._job.recipe.tokens_per_step
        count = torch.stack([(rows[1] != IGNORED).sum() for rows in batch]).sum()
        dist.all_reduce(count)
        return count // self._world.readers

    def learn(
        self, step: int, batch: MicroBatches, tokens: int | torch.Tensor | None = None
    ) -> tuple[Losses, torch.Tensor]:
        """Returns this rank's summed losses and the gradient's norm, without waiting for the device."""
        # Dropout then needs no saved state. Ranks that split a layer must drop the same residuals.
        torch.manual_seed(mix(self._job.settings.seed, step, self._world.rank // self._world.tensor_size))
        # Gradients are summed over the ranks, and the loss is a mean over the step's tokens.
        count = torch.as_tensor(self._job.recipe.tokens_per_step if tokens is None else tokens).double()
        scale = count.clamp(min=1).reciprocal().float()
        total, aux = torch.zeros(2, device=self._world.device)
        with self._attention():
            for number, rows in enumerate(batch, 1):
                self._exchange_gradients(last=number == len(batch))
                loss, balance = self._module(*rows)
                total += loss.detach()
                if self.balancing:
                    aux += balance.detach()
                    loss = loss + self.balancing.weight * balance
                (loss * scale).backward()
        if self._world.tensor_size > 1:
            join_head_norms(self._parameters, self._world.mesh)
        return Losses(total, aux if self.balancing else None), self._optimizer.update(step)

    def measure(self, batch: MicroBatches) -> torch.Tensor:
        """This rank's losses, as `sum_by_position` gives them."""
        with self._evaluating(), self._attention():
            return torch.stack([self._measure(*rows) for rows in batch]).sum(0)

    def _measure(
        self, ids: torch.Tensor, labels: torch.Tensor, positions: torch.Tensor | None = None
    ) -> torch.Tensor:
        losses, context = self._module(ids, labels, positions).language, self._job.recipe.model.context
        places = torch.arange(context, device=ids.device)[None] if positions is None else positions
        own = self._module.own_tokens
        return sum_by_position(losses, own(labels) != IGNORED, own(places), context)

    def probe(self, input_ids: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        """The logits. Every rank must ask, with the same ids."""
        eager = torch.compiler.set_stance("force_eager") if self._job.settings.compile else nullcontext()
        with self._evaluating(), eager, self._module.split.off() if self._module.split else nullcontext():
            places = None if positions is None else positions.to(self._world.device)
            return self._module(input_ids.to(self._world.device), None, places).cpu()

    def require_borders(self) -> None:
        """Refuse a model of an unknown family that looks into the document before."""
        ids, positions = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4]]), torch.tensor([[0, 1, 0, 1]] * 2)
        leak, usual = (self.probe(ids, each)[:, 2:].diff(dim=0).abs().max() for each in (positions, None))
        # Attention is allowed its rounding. A recurrent layer isn't, since it leaks little until trained.
        if leak > (0 if has_recurrent_layers(self._module.model) else usual / 4):
            raise Mistake(
                f"A {self.config.model_type} model can't keep packed documents apart in this transformers, "
                "so it takes neither train.document_masking nor chats."
            )

    def _spared_decay(self) -> set[str]:
        if self._job.recipe.optimizer.decay_embeddings:
            return set()
        modules = self._module.named_modules()
        return {f"{name}.weight" for name, module in modules if isinstance(module, torch.nn.Embedding)}

    def _hidden_matrices(self) -> set[str]:
        """The blocks' linear maps. Experts stack theirs in three dimensions."""
        return {
            name
            for prefix, block in blocks_of(self._module.model).items()
            for path, module in block.named_modules(prefix=f"model.{prefix}")
            for name, each in module.named_parameters(path, recurse=False)
            if not isinstance(module, torch.nn.Embedding)
            and (each.ndim == 2 or (each.ndim == 3 and is_experts(path, module)))
            and not name.endswith("bias")
        }

    def _exchange_gradients(self, last: bool) -> None:
        """Replicas talk once a step. Shards scatter after every micro-batch, to stay small."""
        replicas, shards, _ = self._world.mesh.shape
        if shards == 1:
            self._module.set_requires_gradient_sync(last)
            self._module.set_reshard_after_backward(last)
        elif replicas > 1:
            self._module.set_requires_all_reduce(last)

    def _attention(self) -> AbstractContextManager[None]:
        return sdpa_kernel(_ATTENTION_KERNELS, set_priority=True) if self._job.gpus else nullcontext()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._module.eval()
        with torch.no_grad():
            yield
        self._module.train()
        # With no backward pass, the gathered weights would stay in place of the shards.
        for module in self._module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
