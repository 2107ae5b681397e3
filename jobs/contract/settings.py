"""What all settings share: strict keys, durations with units, and references to secrets."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from jobs.contract.errors import Mistake

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MINUTES_A_DAY = 1440
_NUMBER = r"\d+(?:\.\d+)?"
_WITH_UNITS = re.compile(rf"(?:{_NUMBER}\s*[dhms]\s*)+")
_CLOCK = re.compile(r"(?:(\d{1,30})[-:])?(\d{1,30}):([0-5]?\d):([0-5]?\d)")


class Settings(BaseModel):
    """A group of settings. A key that it doesn't know is an error, never ignored."""

    model_config = ConfigDict(
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        # The heading of a section in Prefect's form.
        model_title_generator=lambda model: re.sub(r"(Settings|Overrides)$", "", model.__name__),
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_sections(cls, values: Any) -> Any:
        """A section whose lines are all commented out reads as null."""
        if not isinstance(values, dict):
            return values
        defaults = {
            name: field.get_default(call_default_factory=True) for name, field in cls.model_fields.items()
        }
        sections = {name for name, default in defaults.items() if isinstance(default, BaseModel | dict)}
        return {key: value for key, value in values.items() if value is not None or key not in sections}

    @property
    def is_spelled_out(self) -> bool:
        """Whether it gives every key that has a default, as Prefect's form does and no person would."""
        fields = type(self).model_fields
        usual = {name for name, f in fields.items() if f.default and isinstance(f.default, str | int | float)}
        return usual <= self.model_fields_set

    def without_defaults(self) -> Self:
        """The same values, of which only those that differ from their defaults count as given."""
        values = {name: v.without_defaults() if isinstance(v, Settings) else v for name, v in self}
        fields = type(self).model_fields
        given = {name for name, value in values.items() if _differs(value, fields[name].default)}
        return cast(Self, type(self).model_construct(given, **values))


def _differs(value: Any, default: Any) -> bool:
    return bool(value.model_fields_set if isinstance(default, Settings) else value != default)


def parse_duration(value: Any) -> float:
    """Read `90s`, `1h30m`, `1:00:00`, `1-12:00:00` or a bare number, as seconds."""
    text = str(value).strip().lower()
    if _WITH_UNITS.fullmatch(text):
        parts = re.findall(rf"({_NUMBER})\s*([dhms])", text)
        return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        # `10:00` is refused too: Slurm reads it as minutes, and most people as hours.
        raise ValueError(f"{value!r} is not a duration; write it as 90s, 10m, 4h, 1:00:00 or 1-12:00:00")
    return number


class BareSeconds(float):
    """A duration that was written with no unit."""


def _marked_if_bare(value: Any, parse: Callable[[Any], float]) -> float:
    is_bare = isinstance(value, BareSeconds) or str(value).strip().isdecimal()
    return BareSeconds(parse(value)) if is_bare else parse(value)


def refuse_bare_minutes(name: str, limit: float) -> None:
    """Refuse a time limit with no unit, unless it is far likelier to be seconds than sbatch's minutes."""
    is_whole_days = limit % _MINUTES_A_DAY == 0 and limit % 3600 and limit <= 30 * _MINUTES_A_DAY
    if isinstance(limit, BareSeconds) and (0 < limit <= 2 * _MINUTES_A_DAY or is_whole_days):
        raise Mistake(
            f"{name} is {limit:g}, with no unit. Write {limit:g}m for minutes, as sbatch reads it "
            f"({format_duration(60 * limit)}), or {limit:g}s for seconds ({format_duration(limit)})."
        )


def format_duration(seconds: float) -> str:
    """Write seconds for people, to two units: `4.2s`, `3m 05s`, `2d 04h`."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    whole = round(seconds)
    for large, small in ("dh", "hm", "ms"):
        if whole >= _UNIT_SECONDS[large]:
            count, rest = divmod(whole, _UNIT_SECONDS[large])
            return f"{count}{large} {rest // _UNIT_SECONDS[small]:02d}{small}"
    return f"{whole}s"


def format_money(amount: float) -> str:
    return f"${amount:,.0f}" if amount >= 100 else f"${amount:,.2f}"


def _check_secret_reference(value: str) -> str:
    if value and not re.fullmatch(r"(env|file|block):.+", value):
        raise ValueError("give the secret's place, not its value: env:NAME, file:PATH or block:NAME")
    return value


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


Duration = Annotated[float, BeforeValidator(parse_duration), WithJsonSchema({"type": ["string", "number"]})]
"""Seconds, which users may write with units."""

TimeLimit = Annotated[Duration, WrapValidator(_marked_if_bare)]
"""sbatch reads a bare number as minutes, so one is remembered, and no job is started with it."""

SecretReference = Annotated[str, AfterValidator(_check_secret_reference)]
"""Where a secret is kept, or empty. Settings are printed and stored, so they never hold the secret itself."""

CommaSeparated = BeforeValidator(_as_list)
"""Lets a list of plain words be written as `a,b`: `Annotated[list[str], CommaSeparated]`."""


def check_bucket(address: str) -> str:
    if address and not re.fullmatch(r"s3://[A-Za-z0-9][A-Za-z0-9._-]+(/.*)?", address):
        raise ValueError("write it as s3://BUCKET/PREFIX")
    return address.rstrip("/")


def _check_endpoint(address: str) -> str:
    if address and not re.fullmatch(r"https?://[^\s@]+", address):
        raise ValueError("write it as https://HOST, and give credentials under `secrets`")
    return address


Bucket = Annotated[str, AfterValidator(check_bucket)]
Endpoint = Annotated[str, AfterValidator(_check_endpoint)]
