"""Writes docs/settings.md from the settings' own models: `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from blocks.job import Resources
from blocks.kinds import KINDS
from blocks.parsing import models_in
from blocks.settings import ClusterSettings
from deployments.nightly import Schedules
from tasks.settings import RunSettings

PAGE = Path(__file__).with_name("settings.md")
_INTRODUCTION = """# Settings

Generated from the models by `make docs`. The same keys serve in YAML, in `--set a.b=value` and in
Prefect's form.

- An unknown key or a key given twice is an error. Files are UTF-8 or UTF-16, up to 1 MiB.
- A file or a `--set` value may be nested 50 levels deep, and hold 100,000 values and 4 MiB of text with each
  alias written out. `data.source` may stand for 100,000 addresses, with 16 ranges in each. A secret's file
  may have 1 MiB, and a model's `config.json` 4 MiB.
- A duration is `90s`, `10m`, `1h30m`, `1:00:00` or `1-12:00:00`. A bare number is seconds.
- A secret is given by its place: `env:NAME`, `file:PATH` or `block:NAME` (a Prefect Secret block).
- `cluster`, and the local paths in a cluster file, start from the folder of the file that names them. Other
  relative paths start from the cluster's `workdir`, or on the mock from the current folder.
- A filter's file starts from the run file's folder.
- `train.recipe`, `train.model.config` and a `file:` secret are looked for beside the file that names them,
  and then in the current folder. Given with `--set`, they start from the current folder.
"""


def render() -> str:
    seen: dict[type[BaseModel], str] = {}
    parts = [
        _INTRODUCTION,
        "## Resources\n\nIn a cluster file, and under `resources.<stage>` in a run file.\n",
    ]
    parts += _tables(Resources, "", seen)
    parts += ["## Run file\n", *_tables(RunSettings, "", seen)]
    parts += ["## Every cluster file\n", *_tables(ClusterSettings, "", seen, inherited=Resources)]
    for kind, model in KINDS.items():
        parts += [f"## `kind: {kind}`\n", *_tables(model, "", seen, inherited=ClusterSettings)]
    parts += ["## Schedules file\n", *_tables(Schedules, "", seen)]
    return "\n".join(parts)


def _tables(
    model: type[BaseModel],
    prefix: str,
    seen: dict[type[BaseModel], str],
    inherited: type[BaseModel] = BaseModel,
) -> Iterator[str]:
    """The model's own table, and then one for each section that hasn't had one."""
    above = inherited.model_fields if inherited is not BaseModel else {}
    fields = {
        name: field
        for name, field in model.model_fields.items()
        if name != "kind" or (field.is_required() and prefix)
        if name not in above or field.description != above[name].description
    }
    rows = (f"| `{name}` | {_default(field)} | {_meaning(field)} |" for name, field in fields.items())
    yield "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
    for name, field in fields.items():
        sections = list(_sections(field.annotation))
        for section in sections:
            if section not in seen and not issubclass(section, Resources):
                seen[section] = prefix + name
                kind = f" of kind `{section.model_fields['kind'].default}`" if len(sections) > 1 else ""
                yield f"### `{prefix}{name}`{kind}\n"
                yield from _tables(section, f"{prefix}{name}.", seen)


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    listed = get_origin(annotation) in (list, dict)
    return models_in(get_args(annotation)[-1] if listed else annotation)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", [], {}) or any(_sections(field.annotation)):
        return ""
    text = json.dumps(value).replace('"', "").replace("|", "\\|")
    return f"`{text}`"


def _meaning(field: FieldInfo) -> str:
    text = field.description or ""
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) > 1 and not all(str(choice) in text for choice in choices):
        text += f" One of {', '.join(f'`{choice}`' for choice in choices if choice)}."
    return text.replace("|", "\\|").replace("<", "&lt;").strip()


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
