"""The exceptions that explain a failure. Their messages are shown to users as they are, with no traceback."""

import errno

from jobs.contract.failures import Cause

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)
DISK_FULL_EXIT = 122
"""The exit code of a job that ends for a full disk, on which its log may have had no room to say so."""


class PretrainError(Exception):
    """A failure that has been explained. Programs can compare its `cause`, also with plain text.

    A job's `evidence` reaches the flow as fields of its `failure` event.
    """

    def __init__(self, message: str, cause: Cause = Cause.ERROR, **evidence: str | int) -> None:
        super().__init__(message)
        self.cause, self.evidence = Cause(cause), evidence


class FatalError(PretrainError):
    """Trying again can't help, so the message says what to change."""


Mistake = FatalError
"""The name that code and the docs use.

Prefect and Python print an error's class before its message. Many of these errors are no mistake of the
user's, so the class itself has a name that blames nobody.
"""


class TransientError(PretrainError):
    """Trying again may help: the network, a node, preemption, a time limit or a hang."""


class Cancelled(PretrainError):
    """Someone stopped the run or its job on purpose."""


NO_NETWORK = "If the compute nodes have no internet, set `internet: login` or `proxy` in the cluster file."
