"""Merge a user's overrides into a cloud's config, and compare what exists with what is asked for."""

from collections.abc import Iterator
from typing import Any

from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

_NAME_KEYS = ("Name", "InstanceGroupName", "group", "id")
_MOST_SHOWN = 8


def merged(base: Any, overrides: Any) -> Any:
    """Mappings merge key by key, and lists of named items item by item. null removes a key."""
    if isinstance(base, dict) and isinstance(overrides, dict):
        both = base | {key: merged(base.get(key), value) for key, value in overrides.items()}
        return {key: value for key, value in both.items() if value is not None}
    if (old := _by_name(base)) and (new := _by_name(overrides)):
        return list(merged(old, new).values())
    return overrides


def require_same(subject: str, existing: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuse, since changing what exists could end someone's jobs or lose their data."""
    have, want = dict(_leaves(existing)), dict(_leaves(wanted))
    differences = [
        f"  {key} is {have.get(key, 'absent')}, and the cluster file asks for {want.get(key, 'none')}"
        for key in want | have
        if have.get(key) != want.get(key)
    ]
    if differences:
        listed = "\n".join(differences[:_MOST_SHOWN])
        raise Mistake(
            f"{subject} exists with another shape, and was left as it is:\n{listed}\n"
            "Make the file match, choose another provision.name, or run `pretrain-flows teardown` first.",
            Cause.SHAPE,
        )


def not_ours(subject: str) -> Mistake:
    return Mistake(
        f"{subject} exists, but wasn't made from this cluster file, and was left as it is. Choose another "
        "provision.name, or leave `provision` out and say how to reach the cluster.",
        Cause.NOT_OURS,
    )


def _by_name(items: Any) -> dict[str, Any]:
    if isinstance(items, list):
        for key in _NAME_KEYS:
            if all(isinstance(item, dict) and key in item for item in items):
                return {str(item[key]): item for item in items}
    return {}


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if branches := value if isinstance(value, dict) else _by_name(value):
        for key, branch in branches.items():
            yield from _leaves(branch, f"{path}.{key}" if path else key)
    elif value not in ("", {}):
        yield path, str(value)
