"""Which checkpoints stay."""

from collections.abc import Iterable

from jobs.contract.train import Checkpoint, Milestones, pin_path

EVALUATION = "evaluate"
"""The reader for which training pins the steps of `evaluate.every`."""


def best(found: list[Checkpoint]) -> Checkpoint | None:
    """The one with the lowest validation loss."""
    validated = {(c.validation_loss, c.step): c for c in found if c.validation_loss is not None}
    return validated[min(validated)] if validated else None


def surplus(
    found: list[Checkpoint], keep: int, milestones: Milestones, names: Iterable[str]
) -> list[Checkpoint]:
    """All but the newest `keep` that were due, the newest of all, the best, milestones and the pinned.

    The step before a cooldown is a milestone. `names` are those in the folder of checkpoints.
    """
    spared = [*[c for c in found if not c.only_as_best][-keep:], *found[-1:], best(found)]
    spared += [each for each in found if each.precedes_cooldown]
    pins = [name for name in names if name.startswith(".pin-")]
    return [
        each
        for each in found
        if each not in spared and each.step not in milestones
        if not any(pin.startswith(pin_path(each.path, "").rpartition("/")[2]) for pin in pins)
    ]
