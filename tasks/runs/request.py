"""What a run was asked for: its settings and the local files that they name, kept in its folder.

A controller and `resume` carry on from it. It holds the places of secrets, and never their values.
"""

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, field_validator

from blocks.cluster import Files
from blocks.job import Private
from jobs.contract.atomic import write_atomically
from jobs.contract.data import SHOWN
from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from jobs.contract.train_settings import AUTO_RECIPE
from tasks.custom import bundle_of
from tasks.lineage.training_state import changed_settings, flat
from tasks.recipes.files import load_recipe, read_config, recipe_names
from tasks.runs.stored import stored_state
from tasks.runtime.bundle import Bundle
from tasks.runtime.run import Run
from tasks.settings import RunSettings
from tasks.train.resolve import sent_files

_RECIPE = "recipe.yaml"


class _File(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    content: bytes
    executable: bool = False
    private: bool = False

    def is_like(self, other: "_File | None") -> bool:
        return other is not None and (self.content, self.executable) == (other.content, other.executable)


class Request(Record):
    settings: dict[str, Any]
    """Only the keys that were given. Paths of `files` are relative."""
    files: dict[str, _File] = {}
    folder: str = ""
    """On the mock, where relative paths start."""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, _File]) -> dict[str, _File]:
        if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in files):
            raise ValueError("a file lies outside its folder")
        return files

    @classmethod
    def of(cls, run: Run) -> "Request":
        settings = run.asked.model_dump(mode="json", context=SHOWN, exclude_unset=True, exclude={"cluster"})
        request = cls(settings=settings, folder=str(Path.cwd()) if run.cluster.simulated else "")
        # A file that can't be read is one that none of the chosen stages needs, or they'd have been refused.
        with suppress(Mistake):
            request._add_recipe(run.asked)
        for custom, keys in zip(
            run.settings.custom_stages, request.settings.get("custom_stages", []), strict=True
        ):
            with suppress(Mistake):
                request._add_files(bundle_of(run, custom), f"stages/{custom.name}", keys)
        if (train := run.settings.train).sender.sent_files:
            with suppress(Mistake):
                request._add_files(sent_files(run), train.engine, request.settings["train"][train.engine])
        return request

    def _add_files(self, bundle: Bundle, folder: str, keys: dict[str, Any]) -> None:
        for name, content in bundle.contents.items():
            self.files[f"{folder}/{name}"] = _File(
                content=content, executable=name in bundle.executables, private=isinstance(content, Private)
            )
        keys |= {"files": sorted(bundle.contents), "files_from": folder}

    def _add_recipe(self, settings: RunSettings) -> None:
        train = settings.train
        if isinstance(config := train.model.model_dump()["config"], str) and config:
            self.settings["train"]["model"]["config"] = read_config(config)
        if train.recipe not in (AUTO_RECIPE, *recipe_names()):
            recipe = load_recipe(train.recipe)
            recipe.model.config = recipe.model.config and read_config(recipe.model.config)
            self.files[_RECIPE] = _File(
                content=yaml.safe_dump(recipe.model_dump(mode="json", exclude_unset=True)).encode()
            )
            self.settings["train"]["recipe"] = _RECIPE

    def unpack(self, folder: Path) -> dict[str, Any]:
        """Write the files into a folder of this machine, and give a run file's keys that name them there."""
        for name, file in self.files.items():
            mode = (0o777 if file.executable else 0o666) & (0o700 if file.private else 0o777)
            write_atomically(folder / name, file.content, mode)
        keys: dict[str, Any] = json.loads(json.dumps(self.settings))
        if _RECIPE in self.files:
            keys["train"]["recipe"] = str(folder / _RECIPE)
        senders = (keys.get("train", {}).get(engine, {}) for engine in ("script", "trl"))
        for custom in [*keys.get("custom_stages", []), *(each for each in senders if each.get("files"))]:
            custom["files_from"] = str(folder / custom.get("files_from", ""))
        return keys

    def differences(self, other: "Request") -> list[str]:
        """What `other` asks for that this doesn't, in words."""
        before, now = (flat(RunSettings(**each.settings).shown()) for each in (self, other))
        names = sorted(
            name
            for name in self.files | other.files
            if not (name in self.files and self.files[name].is_like(other.files.get(name)))
        )
        return changed_settings(dict.fromkeys(now) | before, now) + [f"{name} differs" for name in names]

    def store(self, files: Files, run_dir: str) -> str:
        """Returns its path."""
        path, content = f"{run_dir}/requests/{fingerprint(self)}.json", self.encode()
        if not ((found := files.stat(path)) and found.size == len(content)):
            files.write(path, content, private=any(each.private for each in self.files.values()))
        return path


def read_request(files: Files, path: str) -> Request | None:
    with suppress(ValueError):
        return Request.model_validate_json(files.read(path) or b"")
    return None


def stored_request(files: Files, run_dir: str) -> Request:
    """Return the request of the run's last flow."""
    state, folder = stored_state(files, run_dir), f"{run_dir}/requests"
    if state and not state.request and state.settings:
        # The first release kept the settings alone.
        return Request(settings={key: value for key, value in state.settings.items() if key != "cluster"})
    listed = files.list(folder)
    newest = max(
        (name for name in listed if name[0] != "."), key=lambda name: listed[name].modified, default=""
    )
    name = state.request.rpartition("/")[2] if state and state.request else newest
    if name and (request := read_request(files, f"{folder}/{name}")):
        return request
    raise Mistake(f"{run_dir} holds no whole copy of its settings. Give `pretrain` the run file.")
