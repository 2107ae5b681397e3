"""What an error's words say of its cause. A job reads its exceptions by this table, and the flow its logs."""

import re
from typing import Final, Literal, NamedTuple

from jobs.contract.errors import Mistake, PretrainError, TransientError
from jobs.contract.failures import Cause


class Symptom(NamedTuple):
    blame: Literal["user", "node", "peer", "unknown"]
    """`peer`: it is the echo of a failure somewhere else."""
    cause: Cause
    meaning: str
    pattern: str

    def error(self, node: str, words: str) -> PretrainError:
        message = f"{self.meaning.format(node=node or 'a node')} {words.strip()[:300]}".strip()
        if self.blame == "unknown":
            return Mistake(message, self.cause, culprit=node, unexplained=True)
        if not self.cause.is_retried:
            return Mistake(message, self.cause)
        return TransientError(message, self.cause, culprit=node if self.cause.blames_node else "")


DISK_IS_FULL = "The disk is full. Free some space, and run again."
_LOST_TOUCH: Final = ("peer", Cause.PEER_LOST, "{node} lost touch with another node.")
_GPU: Final = ("node", Cause.GPU_ERROR, "A GPU of {node} failed.")
_CACHE = r"(triton|inductor|pretrain-flows-kernels|kernel cache)"
_FILE_TROUBLE = r"(No such file|resource busy|Stale file|No space left|not empty|file too short|invalid ELF)"

SYMPTOMS = (
    # A collective that was given up leaves garbage where a size should be.
    Symptom(*_LOST_TOUCH, r"Tried to allocate (more than 1 ?EB|[\d.]+ [TPE]iB|\d{5,}\.\d+ GiB)"),
    Symptom(
        *_GPU,
        r"\bECC error|uncorrectable|\bXid\b|fallen off the bus|GPU is lost|GPU requires reset|nvlink error"
        r"|system not yet initialized|cudaErrorSystemNotReady|\bError 802\b|busy or unavailable"
        r"|Driver/library version mismatch|Unable to determine the device handle"
        r"|fabric ?manager.*(fail|not running)",
    ),
    Symptom(
        "node",
        Cause.CONTAINER,
        "The container didn't start on {node}.",
        r"nvidia-container-cli: (detection|initialization|device|mount) error|nvml error"
        r"|Failed to initialize NVML|unresolvable CDI|hooks\.d/\S+ exited with return code",
    ),
    Symptom(
        "user",
        Cause.ERROR,
        "torch.compile needs a C compiler and Python's headers on {node}. Or set train.compile=false.",
        r"Failed to find C compiler|Python\.h|No working C\+\+ compiler",
    ),
    Symptom(
        "node",
        Cause.KERNEL_CACHE,
        "The cache of compiled kernels failed on {node}.",
        rf"{_FILE_TROUBLE}.*{_CACHE}|{_CACHE}.*/.*{_FILE_TROUBLE}",
    ),
    Symptom(
        "user",
        Cause.OUT_OF_MEMORY,
        "It ran out of memory on {node}.",
        r"out of memory|can't allocate memory|_ALLOC_FAILED|\bMemoryError|std::bad_alloc",
    ),
    Symptom(
        "user",
        Cause.DISK_FULL,
        DISK_IS_FULL,
        # The last two are how torch.save reports a write that the disk refused.
        r"No space left on device|quota exceeded|unexpected pos \d+ vs|file write failed",
    ),
    # These come with the words of a GPU's or the network's failure, and are most often the code's.
    Symptom(
        "unknown",
        Cause.ERROR,
        "",
        r"device-side assert|no kernel image|driver .*(too old|insufficient)|ncclInvalid",
    ),
    Symptom(
        "node",
        Cause.MOUNT,
        "{node} lost a disk.",
        r"No such device(?! or address)|Stale (NFS )?file handle|Input/output error|Remote I/O error"
        r"|Transport endpoint is not connected|after transport endpoint shutdown|Bus error|SIGBUS",
    ),
    Symptom(
        *_GPU,
        r"CUDA (driver |unknown )?(error|initialization)|Cuda failure|cudaGetDeviceCount|No CUDA GPUs"
        r"|no CUDA-capable device|Triton Error \[CUDA\]"
        r"|STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)",
    ),
    Symptom(
        "node",
        Cause.NETWORK_DEVICE,
        "A network device of {node} failed.",
        r"ibv_(open_device|create_\w+|query_\w+) failed|async (fatal )?event.*(port error|catastrophic)"
        r"|NET/OFI.*(unable to|couldn't) open",
    ),
    Symptom(
        *_LOST_TOUCH,
        r"gloo|NCCL|Connection (closed|reset|refused)|Broken pipe|Socket Timeout|^(Dist|Rendezvous)\w*Error",
    ),
)
"""The first that matches counts."""


def symptom_of(words: str) -> Symptom | None:
    # Cut, since the patterns aren't linear and a log's line can have any length.
    return next((each for each in SYMPTOMS if re.search(each.pattern, words[:2000], re.IGNORECASE)), None)
