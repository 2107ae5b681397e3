"""Reads a launcher's `conf/` folder as its main.py does, and keeps track of what has been used."""

import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jobs.contract.errors import Mistake
from tasks.train.engines.shared import flatten

_RESOLVERS = {
    "multiply": lambda left, right: left * right,
    "divide_ceil": lambda left, right: math.ceil(left / right),
    "divide_floor": lambda left, right: math.floor(left / right),
}
_REQUIRED = object()


class Conf:
    """The settings in effect, by dotted keys. Each is either taken, or listed as left out."""

    def __init__(self, values: dict[str, Any], choices: dict[str, str], folder: Path) -> None:
        self.values = values
        self.choices = choices
        """The file that each config group stands for, such as `gpt3/5b`."""
        self._folder = folder
        self._used: set[str] = set()
        self._reasons: dict[str, str] = {}

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        """A value that is carried over. null counts as missing."""
        self._used.add(key)
        if (value := self.values.get(key)) is not None:
            return value
        if default is _REQUIRED:
            raise Mistake(f"The launcher's config has no value for {key}. Give one, as {key}=VALUE.")
        return default

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        """Like `take`, but for a number that is calculated with before the settings check it."""
        value = self.take(key, default)
        if not isinstance(value, int | float):
            raise Mistake(f"{key} is {value!r} in the launcher's config, and must be a number.")
        return value

    def section(self, key: str) -> dict[str, Any]:
        """What lies under a key. Looking doesn't count as taking."""
        items = self.values.items()
        return {name.removeprefix(f"{key}."): value for name, value in items if name.startswith(f"{key}.")}

    def skip(self, key: str) -> None:
        """A key or a section that has no effect, or whose effect we have anyway."""
        self._used |= {key, *(f"{key}.{name}" for name in self.section(key))}

    def leave_out(self, key: str, reason: str) -> None:
        self.skip(key)
        self._reasons[key] = reason

    def leave_out_if_set(self, key: str, reason: str) -> None:
        if self.values.get(key) or any(self.section(key).values()):
            self.leave_out(key, reason)

    def is_unused(self, key: str) -> bool:
        return key not in self._used and self.values.get(key) is not None

    def left_out(self) -> dict[str, str]:
        """Every setting that wasn't carried over, with the reason."""
        return self._reasons | dict.fromkeys(
            filter(self.is_unused, self.values), "Nothing here stands for it."
        )

    def seconds(self, group: str) -> int:
        """A stage's `run.time_limit`, which is written as Slurm reads it. 0 if it has none."""
        key = f"{group}.run.time_limit"
        limit = self.take(key, 0)
        if isinstance(limit, int):
            return limit if self._was_a_clock(group, limit) else 60 * limit
        if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", str(limit)):
            raise Mistake(f"{key}: {limit!r} is not a time limit that Slurm reads.")
        days, _, clock = limit.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))

    def _was_a_clock(self, group: str, number: int) -> bool:
        """YAML reads an unquoted 4:00:00 as the number 14400."""
        file = self._folder / group / f"{self.choices.get(group)}.yaml"
        clock = f"{number // 3600}:{number // 60 % 60:02d}:{number % 60:02d}"
        return file.is_file() and bool(re.search(rf"time_limit:\s*{clock}".encode(), file.read_bytes()))


def read_conf(folder: Path, overrides: Sequence[str] = ()) -> Conf:
    if not (folder / "config.yaml").is_file():
        raise Mistake(f"{folder} has no config.yaml. Give the launcher's launcher_scripts/conf folder.")
    try:
        from hydra.errors import HydraException
        from omegaconf.errors import OmegaConfBaseException
    except ImportError as error:
        raise Mistake(
            'Hydra is not installed. In the project\'s folder, run: pip install ".[launcher]"'
        ) from error
    from yaml import YAMLError

    try:
        return _compose(folder.resolve(), list(overrides))
    except (HydraException, OmegaConfBaseException, YAMLError, OSError, ValueError) as error:
        raise Mistake(f"Hydra can't read {folder}: {_explain(error)}") from error


def _compose(folder: Path, overrides: list[str]) -> Conf:
    from hydra import compose, initialize_config_dir
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    for name, resolver in _RESOLVERS.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    with warnings.catch_warnings(action="ignore"), initialize_config_dir(str(folder), version_base="1.2"):
        config = compose("config", overrides, return_hydra_config=True)
    HydraConfig.instance().set_config(config)
    choices = dict(config.hydra.runtime.choices)
    # The launcher loads the config of every stage, but resolves only those that run.
    in_effect = {"cluster", "training", *(config.get("stages") or ())}
    idle = {"hydra", *(set(choices) - in_effect)}
    keys = [str(key) for key in config if key not in idle and not str(key).endswith("_config")]
    resolved = {
        key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := config[key])
        else value
        for key in keys
    }
    return Conf(flatten(resolved), choices, folder)


def _explain(error: Exception) -> str:
    if missing := re.search(
        r"Missing mandatory value(?: while resolving interpolation)?: (?!Miss)(\S+)", str(error)
    ):
        return f"{missing[1]} is still ???. Set it in the file, or add {missing[1]}=VALUE to the command."
    return " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
