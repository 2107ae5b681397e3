"""Tell what torch's errors mean. It matters, since one rank's mistake outranks all the others' faults."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.contract.errors import Mistake, PassingFault, PretrainError
from jobs.contract.placement import Placement

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED", re.IGNORECASE)
_OUR_FAULT = re.compile(r"device-side assert|no kernel image|driver .*(too old|insufficient)|ncclInvalid")
_GPU = re.compile(r"CUDA (driver |unknown )?(error|initialization)|STATUS_EXECUTION_FAILED|No CUDA GPUs")
_PEER = re.compile(
    r"gloo|NCCL|Connection (closed|reset|refused)|Broken pipe|Socket Timeout|^(Dist|Rendezvous)\w*Error",
    re.IGNORECASE,
)
_DISK = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EIO)
_MEMORY_ADVICE = (
    "Lower train.micro_batch_size, or set train.activation_checkpointing=true, train.data_parallel=sharded "
    "or more train.nodes. The run then goes on from its last checkpoint."
)


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (PretrainError, SystemExit, KeyboardInterrupt):
        raise
    # torch.distributed.checkpoint's own error is no Exception.
    except BaseException as error:
        for each in _causes(error):
            if explained := _explain(each):
                raise explained from None
        if isinstance(error, Exception):
            raise
        raise Mistake(f"A checkpoint failed: {list(_causes(error))[-1]}") from error


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what lay behind it, on this rank or, in a checkpoint, on another."""
    yield error
    for failure, _ in getattr(error, "failures", {}).values():
        yield from _causes(failure)
    if behind := error.__cause__ or error.__context__:
        yield from _causes(behind)


def _explain(error: BaseException) -> BaseException | None:
    if isinstance(error, PretrainError) or getattr(error, "errno", None) in _DISK:
        return error
    if not isinstance(error, Exception):
        return None
    text, node = f"{type(error).__name__}: {error}", Placement().node
    summary = text.splitlines()[0][:300]
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return Mistake(f"Training ran out of memory on {node}. {_MEMORY_ADVICE}\n{summary}", "out_of_memory")
    if re.search(r"unexpected pos \d+ vs|file write failed", text):
        # How torch.save reports a write that the disk refused.
        return Mistake("A checkpoint couldn't be written. Free some space, and run again.", "disk_full")
    if re.search(r"Failed to find C compiler|Python\.h|No working C\+\+ compiler", text):
        return Mistake(
            f"torch.compile needs a C compiler and Python's headers on {node}. Or set train.compile=false."
        )
    if isinstance(error, OSError) or _OUR_FAULT.search(text):
        return None
    if _GPU.search(text):
        return PassingFault(f"A GPU of {node} failed. {summary}", "gpu_error")
    if _PEER.search(text):
        return PassingFault(f"{node} lost touch with another node. {summary}", "peer_lost")
    return None
