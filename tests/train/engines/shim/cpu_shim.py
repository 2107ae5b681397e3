"""Makes NVIDIA's CUDA-only training code run on CPUs, with gloo in place of NCCL.

Only devices are faked: the models, optimizers, parallel layouts and checkpoints are NVIDIA's own.
"""

import contextlib
import functools
import importlib
import os
import sys
import types

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

_FACTORIES = (
    "empty zeros ones full tensor arange rand randn randint as_tensor empty_like zeros_like ones_like"
)
_COUNTERS = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved device_memory_used"
_IGNORED = "set_device synchronize empty_cache manual_seed reset_peak_memory_stats"


def _nothing(*args, **options):
    return None


def _names_a_gpu(device):
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _without_gpus(arguments):
    return tuple("cpu" if _names_a_gpu(argument) else argument for argument in arguments)


def _cpu_options(options):
    moved = {"device": "cpu"} if _names_a_gpu(options.get("device")) else {}
    return options | moved | ({"pin_memory": False} if options.get("pin_memory") else {})


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        if function is torch.device and args and _names_a_gpu(args[0]):
            return function("cpu")
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            args = _without_gpus(args)
        return function(*args, **_cpu_options(kwargs or {}))


class _Stream:
    __init__ = wait_stream = synchronize = wait_event = record = wait = _nothing

    def record_event(self):
        return self

    def elapsed_time(self, other):
        return 0.0


def _fake_the_device():
    cuda = torch.cuda
    # Torch's own code, and Megatron's kernels, must still see that there is no GPU.
    believers = ("megatron.training", "nemo.")
    cuda.is_available = lambda: sys._getframe(1).f_globals.get("__name__", "").startswith(believers)
    cuda.is_initialized = lambda: sys._getframe(1).f_globals.get("__name__", "").startswith("nemo.")
    cuda.current_device = lambda: 0
    cuda.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cuda.get_device_capability = lambda *args: (9, 0)
    hopper = types.SimpleNamespace(major=9, minor=0, total_memory=2**36, name="cpu")
    cuda.get_device_properties = lambda *args: hopper
    cuda.Stream = cuda.Event = _Stream
    cuda.current_stream = cuda.default_stream = _Stream
    cuda.stream = contextlib.nullcontext
    cuda.is_current_stream_capturing = lambda: False
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _nothing
    torch._C._accelerator_emptyHostCache = torch._C._accelerator_emptyCache = _nothing
    for name in _IGNORED.split():
        setattr(cuda, name, _nothing)
    for name in _COUNTERS.split():
        setattr(cuda, name, lambda *args, **options: 0)


def _share_the_cpu_generator():
    streams = importlib.import_module("megatron.core.tensor_parallel.random")
    fork = torch.random.fork_rng
    torch.random.fork_rng = lambda *args, **options: fork(devices=[])
    torch.cuda.get_rng_state = streams._get_cuda_rng_state = lambda *args, **options: torch.get_rng_state()
    torch.cuda.set_rng_state = streams._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(
        state
    )


def _keep_tensors_on_the_cpu():
    # Torch rejects a numbered device while it parses the arguments, before any mode is asked.
    def on_cpu(function, *args, **options):
        return function(*args, **_cpu_options(options))

    for name in _FACTORIES.split():
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
    to, type_of = torch.Tensor.to, torch.Tensor.type

    def claimed_type(tensor, *args, **options):
        found = type_of(tensor, *args, **options)
        return "torch.cuda." + found.rpartition(".")[2] if isinstance(found, str) else found

    torch.Tensor.to = lambda tensor, *args, **options: on_cpu(to, tensor, *_without_gpus(args), **options)
    torch.Tensor.type = claimed_type
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda self, *_, **__: self


def _use_gloo_and_fork():
    join, context = dist.init_process_group, torch.multiprocessing.get_context

    def join_by_gloo(backend=None, *args, device_id=None, **options):
        return join("gloo", *args, **options)

    def exchange_by_lists(output, given, output_split_sizes=None, input_split_sizes=None, **options):
        # Megatron makes lists of its experts' counts only as it copies them off a GPU.
        sizes = (
            each.tolist() if torch.is_tensor(each) else each
            for each in (output_split_sizes, input_split_sizes)
        )
        return exchange(output, given, *sizes, **options)

    exchange = dist.all_to_all_single
    dist.init_process_group, dist.all_to_all_single = join_by_gloo, exchange_by_lists
    # A spawned checkpoint writer would start without these patches.
    torch.multiprocessing.get_context = lambda *args, **options: context("fork")


def pretend_cuda(package):
    """Import `package` while torch still admits that there is no GPU, then patch. Returns a context."""
    importlib.import_module(package)
    _fake_the_device()
    _share_the_cpu_generator()
    _keep_tensors_on_the_cpu()
    _use_gloo_and_fork()
    return _OnCpu()
