"""Warming up the process that workers fork from, and finding out whether a fork of it can use CUDA."""

import gc
import importlib
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from jobs.contract.errors import PretrainError
from jobs.contract.events import emit

_TRIAL_SECONDS = 30.0
"""Enough for eight GPUs whose driver has to be loaded first. Missing it costs only the warm start."""
_STARTED = "started"


class _CudaStarted(Exception):
    """An import has started CUDA in the process that was to be forked."""


def warm(warm_up: Callable[[], None], gpus: bool) -> bool:
    """Do the imports, and return whether workers can be forked. If they can't, tell the user why."""
    # torch then answers whether there is a GPU without starting CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()
    reason = _import_all(warm_up)
    gc.freeze()
    gc.enable()
    if gpus and not reason:
        reason = _try_cuda_in_a_fork()
    if reason:
        # The text names no node, so the flow shows it once however many nodes say it.
        emit("note", text=f"Workers start cold, so each restart repeats their imports: {reason}")
    return not reason


@contextmanager
def leaving_cuda_alone() -> Iterator[None]:
    """Import an engine's packages inside this. If one starts CUDA all the same, the error names it."""
    importers = _watch_cuda()
    with _without_torchao():
        yield
    if importers:
        raise _CudaStarted(f"importing {importers[0]} started CUDA, which a forked process then can't use.")


@contextmanager
def _without_torchao() -> Iterator[None]:
    """Make torchao look uninstalled. A worker can still import it afterwards, as FP8 does.

    transformers imports torchao's quantizers wherever it finds them, and they start CUDA to ask for the
    GPU's model. Hiding the GPU instead would leave torch convinced that it has no Triton.
    """
    is_hidden = "torchao" not in sys.modules
    if is_hidden:
        sys.modules["torchao"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torchao"]


def _watch_cuda() -> list[str]:
    """Return a list that gains the module which is being imported when torch starts CUDA."""
    importers: list[str] = []

    def note_importer() -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        modules = (
            frame.f_globals.get("__name__", "") for frame in frames if frame.f_code.co_name == "<module>"
        )
        importers.append(next((name for name in modules if name not in ("", "__main__")), "the model"))

    # The hook is private to torch. Without it the trial still finds the fault, though not its source.
    with suppress(AttributeError):
        importlib.import_module("torch").cuda._lazy_call(note_importer)
    return importers


def _import_all(warm_up: Callable[[], None]) -> str:
    """Return what spoilt the warm-up, or nothing."""
    try:
        # A worker meets the same mistake, and explains it.
        with suppress(PretrainError):
            warm_up()
    except _CudaStarted as error:
        return str(error)
    except Exception as error:
        return f"warming up failed with {_in_one_line(error)}"
    return ""


def _try_cuda_in_a_fork() -> str:
    """Return why a fork can't start CUDA, or nothing. A library may have started it without torch."""
    if "torch" not in sys.modules:
        return ""
    answer, into = os.pipe()
    if not (trial := os.fork()):
        try:
            os.write(into, _start_cuda().encode(errors="replace")[: select.PIPE_BUF])
        finally:
            os._exit(0)
    os.close(into)
    with open(answer, "rb", buffering=0) as pipe:
        has_answered = bool(select.select([pipe], [], [], _TRIAL_SECONDS)[0])
        said = pipe.read(select.PIPE_BUF).decode(errors="replace") if has_answered else ""
    # It isn't waited for, since a process that is stuck in the driver outlives SIGKILL.
    os.kill(trial, signal.SIGKILL)
    if not has_answered:
        return f"CUDA didn't start within {_TRIAL_SECONDS:g} s on a node, whose GPU may be stuck."
    return "" if said == _STARTED else f"a forked process couldn't start CUDA: {said or 'it crashed.'}"


def _start_cuda() -> str:
    try:
        sys.modules["torch"].cuda.init()
    except Exception as error:
        return _in_one_line(error)
    return _STARTED


def _in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
