"""Facts: the lines that sum a run up on the console, in Prefect and at the top of its report.

Code finds a fact by its key, and the report places it by its section. Its label is only shown.
"""

from typing import Literal

from pydantic import BaseModel

Section = Literal["outcome", "cost", "time", "nodes", "model"]
HEADINGS: dict[Section, str] = {
    "outcome": "What happened",
    "cost": "Cost",
    "time": "Where time was lost",
    "nodes": "Nodes",
    "model": "The model",
}
"""The sections that the report opens with, in order."""


class Fact(BaseModel):
    label: str
    text: str
    section: Section = "outcome"

    def capitalized(self) -> "Fact":
        """The same fact, with a label that can begin a line."""
        return self.model_copy(update={"label": self.label[:1].upper() + self.label[1:]})


Facts = dict[str, Fact]
"""Facts by their keys, in the order in which they are shown."""

_STORED_BY_LABEL: dict[str, tuple[str, Section]] = {
    "Nodes": ("nodes", "nodes"),
    "slowest": ("slowest", "nodes"),
    "goodput": ("goodput", "time"),
    "useful steps": ("goodput", "time"),
    "interruptions": ("interruptions", "time"),
    "skipped": ("skipped", "time"),
    "loss": ("loss", "model"),
    "validation": ("validation", "model"),
    "Converted": ("converted", "model"),
    "Held-out loss": ("held_out_loss", "model"),
    "Sample": ("sample", "model"),
}
"""The key and section of each label in a `run.json` that has no `facts`. New facts are never added here."""


def from_labels(headlines: dict[str, str]) -> Facts:
    """Read the facts of an earlier release, which stored only their labels and texts."""
    facts = {}
    for label, text in headlines.items():
        key, section = _STORED_BY_LABEL.get(label, (label, "outcome"))
        facts[key] = Fact(label=label, text=text, section=section)
    return facts
