"""Reading a run file, whose paths on this machine start from its own folder."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blocks.local_paths import with_paths_beside, with_secrets_beside
from blocks.parsing import parse_settings, with_assignments
from blocks.yaml_file import read_yaml
from jobs.contract.alignment import TrlSettings
from jobs.contract.filters import OWN_FUNCTION
from jobs.contract.script import ScriptSettings
from jobs.contract.train_settings import AUTO_RECIPE
from tasks.recipes.files import recipe_names
from tasks.settings import CustomStage, RunSettings

_SECRETS = ("secrets.*", "train.wandb.api_key", "validation.heartbeat")


def read_run_file(
    file: Path | None, assignments: Sequence[str] = (), beside: Path | None = None
) -> tuple[RunSettings, Path]:
    """The settings, and the folder that their `cluster` starts from: the run file's, or the shell's.

    The file is read as if it lay in the folder `beside`.
    """
    folder = beside or (file.parent if file else Path())
    written = _located(read_yaml(file), folder) if file else {}
    values = _with_filters_beside(Path(), with_assignments(written, assignments))
    settings = parse_settings(RunSettings, values, source="" if assignments or not file else str(file))
    senders: list[CustomStage | ScriptSettings | TrlSettings] = [*settings.custom_stages]
    for each in senders + [settings.train.sender] * bool(settings.train.sender.sent_files):
        each.files_from = str((folder / Path(each.files_from).expanduser()).absolute())
    return settings, folder if values.get("cluster") == written.get("cluster") else Path()


def _located(written: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Resolve the run file's relative paths.

    This precedes `--set`, whose paths start from the shell's folder.
    """
    train = written.get("train")
    is_built_in = isinstance(train, dict) and train.get("recipe") in (AUTO_RECIPE, *recipe_names())
    paths = ["train.model.config", *([] if is_built_in else ["train.recipe"])]
    written = _with_filters_beside(folder, written)
    return dict(with_secrets_beside(folder, with_paths_beside(folder, written, *paths), *_SECRETS))


def _with_filters_beside(folder: Path, written: dict[str, Any]) -> dict[str, Any]:
    written = copy.deepcopy(written)
    data = _section(written, "data")
    corpora = _section(data, "corpora")
    for section in (_section(data, "curate"), *(_section(corpora, name) for name in corpora)):
        for key in section.keys() & {"filters", "redact"}:
            names = section[key]
            if isinstance(names, str):
                names = [name.strip() for name in names.split(",") if name.strip()]
            if isinstance(names, list):
                section[key] = [
                    str((folder / Path(name).expanduser()).absolute())
                    if OWN_FUNCTION.fullmatch(str(name))
                    else name
                    for name in names
                ]
    return written


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := values.get(key), dict) else {}
