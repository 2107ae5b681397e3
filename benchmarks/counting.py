"""Counts what decides a step's speed on GPUs and can be seen without one."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.utils import counters
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

_COLLECTIVES = {"allreduce": "all-reduce", "allgather": "all-gather", "reducescatter": "reduce-scatter"}
_SYNCS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount")
"""The operations whose result, or its shape, the CPU has to wait for."""
_COPIES = ("copy_", "clone", "_to_copy")
_compile, _tolist = torch.compile, torch.Tensor.tolist


@dataclass
class Graphs:
    """What the compiler made of the blocks. Identical blocks share their graphs."""

    training: int = 0
    validation: int = 0
    breaks: list[str] = field(default_factory=list)


@dataclass
class Operations:
    collectives: Counter[str] = field(default_factory=Counter)
    """By kind. Those among the ranks that split tensors have `tensor` before it."""
    collective_bytes: Counter[str] = field(default_factory=Counter)
    """Of the whole tensors."""
    syncs: int = 0
    copied_bytes: int = 0


class Counting(TorchDispatchMode):
    """Counts the operations of this thread, those of traced graphs included."""

    def __init__(self, tensor_group: Any) -> None:
        super().__init__()
        self._counted = Operations()
        self._tensor_ranks = tensor_group and dist.get_process_group_ranks(tensor_group)
        self._graphs = Graphs()

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Once any other kind of mode is entered, `torch.compile` runs the code uncompiled."""
        return True

    def graphs(self) -> Graphs:
        """Those so far."""
        return replace(self._graphs, breaks=[*counters["graph_break"], *counters["unimplemented"]])

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        if isinstance(function, torch.nn.Module):
            function.forward = self.compile(function.forward, **options)
            return function
        compiled = _compile(function, **options | {"backend": self._backend})

        def outside_this_mode(*arguments: Any, **named: Any) -> Any:
            # The compiler won't work under a mode. The graphs that it makes enter this one again.
            with _pop_mode_temporarily() if _get_current_dispatch_mode() is self else nullcontext():
                return compiled(*arguments, **named)

        return outside_this_mode

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if any(isinstance(each, torch.nn.Parameter) for each in inputs):
            self._graphs.training += torch.is_grad_enabled()
            self._graphs.validation += not torch.is_grad_enabled()
        traced = lookup_backend("aot_eager_decomp_partition")(graph, inputs)

        def counted(*arguments: Any) -> Any:
            with self:
                return traced(*arguments)

        return counted

    def read(self, tensor: torch.Tensor) -> Any:
        """`tolist`, which for a CPU's tensor is no operation."""
        self._counted.syncs += 1
        return np.zeros(tensor.shape).tolist() if is_fake(tensor) else _tolist(tensor)

    def take(self) -> Operations:
        """What has been counted since the last call."""
        counted, self._counted = self._counted, Operations()
        return counted

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        name = function.name().partition("::")[2].partition(".")[0]
        self._counted.syncs += name in _SYNCS
        if name == "_local_scalar_dense" and is_fake(args[0]):
            return 1
        result = function(*args, **(kwargs or {}))
        if name in _COPIES:
            self._counted.copied_bytes += result.nbytes
        elif "c10d" in function.namespace:
            self._count_collective(name.replace("_", ""), args, result)
        return result

    def _count_collective(self, name: str, args: Any, result: Any) -> None:
        if kind := next((kind for key, kind in _COLLECTIVES.items() if key in name), None):
            unboxed = (dist.ProcessGroup.unbox(each) for each in args if _is_group(each))
            group = next(unboxed, args[-1])
            group = _resolve_process_group(group) if isinstance(group, str) else group
            kind = f"tensor {kind}" if dist.get_process_group_ranks(group) == self._tensor_ranks else kind
            tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
            self._counted.collectives[kind] += 1
            self._counted.collective_bytes[kind] += max(each.nbytes for each in tensors)


for _operator in (flex_attention, flex_attention_backward):
    _operator.py_impl(Counting)(lambda mode, *arguments, run=_operator: run(*arguments))


def _is_group(argument: Any) -> bool:
    return isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup"


@contextmanager
def counting(tensor_group: Any = None) -> Iterator[Counting]:
    """Meanwhile `torch.compile` traces and partitions as it does for Inductor, but generates no code."""
    torch.compiler.reset()
    counters.clear()
    with (
        Counting(tensor_group) as mode,
        patch.object(torch, "compile", mode.compile),
        patch.object(torch.Tensor, "tolist", lambda tensor: mode.read(tensor)),
        patch.object(FakeTensor, "tolist", lambda tensor: mode.read(tensor)),
    ):
        yield mode
