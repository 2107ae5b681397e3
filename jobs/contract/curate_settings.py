"""The `data.curate` section of a run file."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jobs.contract.settings import CommaSeparated, Settings
from jobs.contract.suggest import did_you_mean

GOPHER_FILTERS = ("gopher", "gopher_quality", "gopher_repetition")
LENGTH_FILTER = re.compile(r"length:(\d{0,12})-(\d{0,12})")
OWN_FILTER = re.compile(r"(.+\.py):([^\W\d]\w*)")
_MOST_HASHES = 1024


def _check_filter(name: str) -> str:
    if (length := LENGTH_FILTER.fullmatch(name)) and length[2] and int(length[1] or 0) > int(length[2]):
        raise ValueError(f"{name} keeps nothing: the least length comes first")
    if not (length or name in GOPHER_FILTERS or OWN_FILTER.fullmatch(name)):
        raise ValueError(
            f'"{name:.80}" is not one of {", ".join(GOPHER_FILTERS)}, length:MIN-MAX or FILE.py:FUNCTION.'
            + did_you_mean(name, GOPHER_FILTERS)
        )
    return name


def _none_if_off(value: Any) -> Any:
    return "none" if value is None or value is False else value


Filters = Annotated[list[Annotated[str, AfterValidator(_check_filter)]], CommaSeparated]


class MinHashSettings(Settings):
    """What makes a near duplicate. The first three defaults are FineWeb's."""

    ngram: int = Field(5, ge=1, le=32, description="Words in an n-gram.")
    bands: int = Field(14, ge=1, description="Documents that agree in a whole band are compared.")
    rows: int = Field(8, ge=1, description="Hashes in a band.")
    similarity: float = Field(0.7, gt=0, le=1, description="The share of all hashes that must then agree.")

    @model_validator(mode="after")
    def _is_small(self) -> "MinHashSettings":
        if self.hashes > _MOST_HASHES:
            raise ValueError(f"bands times rows may be at most {_MOST_HASHES:,}")
        return self

    @property
    def hashes(self) -> int:
        return self.bands * self.rows


class CurateSettings(Settings):
    """Which documents to remove before tokenizing."""

    dedup: Annotated[Literal["near", "exact", "none"], BeforeValidator(_none_if_off)] = Field(
        "near", description="near also removes exact duplicates. Both ignore case and spacing."
    )
    minhash: MinHashSettings = Field(MinHashSettings(), description="For near duplicates.")
    filters: Filters = Field(
        [],
        description="gopher, gopher_quality, gopher_repetition, length:MIN-MAX in characters, or "
        "FILE.py:FUNCTION of this machine, which is given a text and returns whether to keep it.",
    )
    decontaminate: Annotated[list[str], CommaSeparated] = Field(
        [], description="Files on the cluster, or names of harness tasks. Documents that share a 13-gram go."
    )
    task_dir: str = Field("", description="A folder on the cluster with harness tasks of your own.")
