"""Tell what torch's errors mean. It matters, since the first cause outranks what it sets off in the peers."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.contract.symptoms import symptom_of

_CACHE_CODE = re.compile(r"triton/runtime/cache\.py|_inductor/codecache\.py")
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
        # A checkpoint's error is raised on every rank, whichever met it.
        node = "" if hasattr(error, "failures") else Placement().node
        for each in _causes(error):
            if explained := _explain(each, node):
                raise explained from None
        if isinstance(error, Exception):
            raise
        raise Mistake(f"A checkpoint failed: {list(_causes(error))[-1]}", unexplained=True) from error


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error and what lay behind it, on this rank or, in a checkpoint, on another."""
    yield error
    for failure, _ in getattr(error, "failures", {}).values():
        yield from _causes(failure)
    if behind := error.__cause__ or error.__context__:
        yield from _causes(behind)


def _explain(error: BaseException, node: str) -> PretrainError | None:
    if isinstance(error, PretrainError):
        return error
    if not isinstance(error, Exception):
        return None
    words = f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__) if isinstance(error, OSError) else []
    in_cache = any(_CACHE_CODE.search(frame.filename) for frame in frames)
    symptom = symptom_of(f"{words} in the kernel cache" if in_cache else words)
    if symptom is None or symptom.blame == "unknown":
        return None
    # A file's name may well hold the name of a library.
    if symptom.blame == "peer" and getattr(error, "filename", None):
        return None
    if symptom.cause == Cause.OUT_OF_MEMORY:
        symptom = symptom._replace(meaning=f"Training ran out of memory on {{node}}. {_MEMORY_ADVICE}")
    return symptom.error(node, words.splitlines()[0])
