"""An error as a line of `pretrain-flows check`."""

import re

from blocks.cluster import Finding
from jobs.contract.errors import Mistake, PretrainError


def finding_of(subject: str, error: PretrainError, usual_fix: str) -> Finding:
    """A `Mistake` says what is wrong in its first sentence, and what to do in the rest."""
    detail, *rest = (
        re.split(r"(?<=\.)\s+", str(error), maxsplit=1) if isinstance(error, Mistake) else [str(error)]
    )
    return Finding(subject, False, detail, rest[0] if rest else usual_fix)
