"""Reading a run file, whose paths on this machine start from its own folder."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from blocks.kinds import names_block
from blocks.local_paths import with_paths_beside, with_secrets_beside
from blocks.parsing import parse_settings, read_settings, with_assignments
from blocks.yaml_file import read_yaml
from jobs.contract.alignment import TrlSettings
from jobs.contract.errors import Mistake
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
    written = _located(read_settings(file, RunSettings), folder) if file else {}
    values = _with_filters_beside(Path(), with_assignments(written, assignments))
    settings = parse_settings(RunSettings, values, source="" if assignments or not file else str(file))
    senders: list[CustomStage | ScriptSettings | TrlSettings] = [*settings.custom_stages]
    for each in senders + [settings.train.sender] * bool(settings.train.sender.sent_files):
        each.files_from = str((folder / Path(each.files_from).expanduser()).absolute())
    return settings, folder if values.get("cluster") == written.get("cluster") else Path()


def read_pasted(run_file: str, given: Sequence[str] = ()) -> RunSettings:
    """A form's run file, which may be its text, its path or nothing."""
    text = run_file.strip()
    if "\n" in text or ": " in text:
        with _as_file(run_file, "run_file") as pasted:
            return read_run_file(pasted, given, beside=Path())[0]
    settings, folder = read_run_file(Path(text).expanduser() if text else None, given)
    if settings.cluster != "mock" and not names_block(settings.cluster):
        settings.cluster = str(folder / Path(settings.cluster).expanduser())
    return settings


def read_grid(text: str) -> dict[str, Any]:
    """A form's values to try, written as a run file's `sweep.vary`."""
    with _as_file(text, "grid") as pasted:
        return read_yaml(pasted)


@contextmanager
def _as_file(text: str, name: str) -> Iterator[Path]:
    """Errors then name the form's field, and a line in it."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_text(text, encoding="utf-8")
        try:
            yield path
        except Mistake as error:
            raise Mistake(str(error).replace(f"{folder}/", ""), error.cause) from None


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
