"""The `data.curate` section of a run file."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jobs.contract.filters import check_filter, describe_filters
from jobs.contract.settings import CommaSeparated, Settings

_MOST_HASHES = 1024


def _none_if_off(value: Any) -> Any:
    return "none" if value is None or value is False else value


Filters = Annotated[list[Annotated[str, AfterValidator(check_filter)]], CommaSeparated]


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
    filters: Filters = Field([], description=describe_filters())
    decontaminate: Annotated[list[str], CommaSeparated] = Field(
        [], description="Files on the cluster, or names of harness tasks. Documents that quote one go."
    )
    task_dir: str = Field("", description="A folder on the cluster with harness tasks of your own.")
