"""Settings and names as they may be published: with no secret, and no path of the cluster."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jobs.contract.tokenizer_files import is_hub_id

_ADDRESS = re.compile(r"(?P<scheme>\b[a-z][a-z0-9+]*://)(?:[^/?\s]*@)?(?P<rest>[^\s?]*)(?:\?\S*)?")
_FOLDERS = re.compile(r"(?<![\w/.<*])(?<!:(?=//))(?:~\w*|\.{1,2}|file://)?(?:/[^/\n,;\"'=]+)*/(?=[^/\s])")
_SECRET_KEY = re.compile(
    r"(?i)(.*[._-])?(api_?key|access_?key|password|passwd|secret|auth)s?"
    r"|(.*\.)?((hub|hf|wandb|api|auth|access)_)?token"
)
_PLACES = (
    "source",
    "mirror",
    "good",
    "decontaminate",
    "task_dir",
    "block_domains",
    "filters",
    "redact",
    "python",
    "init_from",
    "resume_from",
    "tokenizer",
)
"""These are paths even where they are relative."""
_MAY_BE_ON_THE_HUB = ("init_from", "tokenizer")
_MOST_NAMES = 2
_LEFT_OUT = ("env", "script", "wandb", "mirror_endpoint", "files", "files_from")
"""A script's command and variables may hold anything."""


def publishable(value: Any, key: str = "") -> Any:
    """The same settings, with each path cut to its last name and each address without its login and query."""
    if isinstance(value, dict):
        kept = (name for name in value if name not in _LEFT_OUT and not _SECRET_KEY.fullmatch(str(name)))
        return {name: publishable(value[name], name) for name in kept}
    if isinstance(value, list):
        return [publishable(each, key) for each in value]
    if not isinstance(value, str) or "{%" in value or "{{" in value:
        return value
    if "://" in value and not value.startswith("file://"):
        return _ADDRESS.sub(r"\g<scheme>\g<rest>", value)
    if key in _PLACES and not (key in _MAY_BE_ON_THE_HUB and is_hub_id(value)):
        return value.rstrip("/").rpartition("/")[2]
    return _FOLDERS.sub("", value.rstrip("/") or value)


def publishable_names(files: Sequence[str]) -> list[str]:
    """An address stays. A path keeps its last name, and its folder's if others have that name too."""
    lasts = Counter(each.rpartition("/")[2] for each in files)
    return [
        publishable(each)
        if "://" in each
        else "/".join(each.split("/")[-min(_MOST_NAMES, lasts[each.rpartition("/")[2]]) :])
        for each in files
    ]


def publishable_image(image: str) -> str:
    """enroot writes a registry's user in front, as USER@REGISTRY#IMAGE."""
    return str(publishable(re.sub(r"^[^/#@:]+@(?=[^/]*#)", "", image)))
