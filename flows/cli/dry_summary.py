"""The lines that end a dry run, after all its scripts."""

from collections import Counter
from typing import Any

Section = dict[str, str]
"""Its `title` and `text`."""


def closing_sections(resolved: dict[str, Any], sections: list[Section]) -> list[Section]:
    """A summary, then the warnings and the plan once more."""
    notes = [each for each in sections if each["title"].rpartition(": ")[2] == "note"]
    grids = [each for each in sections if each["title"].startswith("sweep: ")]
    plans = [each for each in sections if each["title"] == "train: plan"]
    closing = [
        {"title": "summary", "text": _summary(resolved, sections)},
        *({"title": "summary: runs of the sweep, each like the first", "text": g["text"]} for g in grids),
    ]
    if notes:
        closing.append({"title": "summary: notes", "text": "\n".join(each["text"] for each in notes)})
    return closing + [{"title": "summary: plan", "text": plan["text"]} for plan in plans]


def _summary(resolved: dict[str, Any], sections: list[Section]) -> str:
    cluster, settings = resolved["cluster"], resolved.get("settings", {})
    titles = (each["title"].partition(": ") for each in sections)
    jobs = Counter(stage for stage, _, rest in titles if rest.startswith("job "))
    data = settings.get("data", {})
    source = list(data.get("corpora") or ()) or data.get("source", "")
    facts = {
        "run": settings.get("name"),
        "cluster": f"{cluster['kind']}, in {cluster['workdir']}",
        "data": _few(source) if isinstance(source, list) else source,
        "jobs shown": ", ".join(f"{stage} {count}" for stage, count in jobs.items()) or "none",
    }
    lines = [f"{label}: {text}" for label, text in facts.items() if text]
    return "\n".join([*lines, "Nothing was submitted or changed."])


def _few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
