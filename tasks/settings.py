"""The run file."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_serializer, model_validator
from pydantic.json_schema import SkipJsonSchema

from blocks.job import Resources
from blocks.settings import VariableName
from jobs.contract.data import SHOWN, DataSettings
from jobs.contract.model import ConvertSettings, EvaluateSettings, ExportSettings
from jobs.contract.records import fingerprint
from jobs.contract.settings import CommaSeparated, SecretReference, Settings
from jobs.contract.train import TrainSettings
from jobs.contract.validation import ValidationSettings

StageName = Literal[
    "provision", "validate", "download", "extract", "tokenize", "train", "convert", "evaluate", "export"
]
STAGES: tuple[StageName, ...] = get_args(StageName)


class StageResources(Resources):
    """What one stage's jobs ask for, over the cluster's own."""

    @model_serializer(mode="wrap")
    def _only_given(self, dump: Any):  # type: ignore[no-untyped-def]  # A return type would replace the schema.
        # Written out and read back, a default would pass for an override of the cluster's value.
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


class RunSettings(Settings):
    """What to train, on which data, and what to make of it."""

    name: str = Field(
        "", description="The run's folder. The same name carries on. If empty, it is made from data.source."
    )
    # Prefect's form has a cluster picker in its place.
    cluster: SkipJsonSchema[str] = Field(
        "mock", description="A cluster file, a saved block (slurm-cluster/NAME) or mock."
    )
    stages: Annotated[list[StageName], CommaSeparated] = Field(
        list(STAGES), min_length=1, description="The stages to run. They always run in the pipeline's order."
    )
    data: DataSettings = Field(DataSettings(), description="The text and the tokenizer.")
    train: TrainSettings = Field(TrainSettings(), description="The model and its training.")
    validation: ValidationSettings = Field(ValidationSettings(), description="The checks of the nodes.")
    convert: ConvertSettings = Field(ConvertSettings(), description="The Hugging Face folder.")
    evaluate: EvaluateSettings = Field(EvaluateSettings(), description="The measures of the model.")
    export: ExportSettings = Field(ExportSettings(), description="The formats for serving.")
    resources: dict[StageName, StageResources] = Field({}, description="By stage, over the cluster's own.")
    retries: int = Field(5, ge=0, description="How often a job is tried again while it gets nothing done.")
    notify: str = Field("", description="A Prefect notification block, such as slack-webhook/NAME.")
    secrets: dict[VariableName, SecretReference] = Field(
        {}, description="Secret variables for the jobs, each as env:NAME, file:PATH or block:NAME."
    )
    teardown: bool = Field(False, description="Delete a provisioned cluster after export. Storage is kept.")

    @field_validator("name")
    @classmethod
    def _is_a_folder_name(cls, name: str) -> str:
        if re.search(r"^[.\s]|\s$|[/\x00-\x1f\x7f]", name) or len(name.encode()) > 200:
            raise ValueError("it names a folder: at most 200 bytes, no slash, and no dot or space in front")
        if name == "data":
            raise ValueError('"data" is the folder of prepared data; choose another name')
        return name

    @field_validator("stages")
    @classmethod
    def _in_order(cls, stages: list[StageName]) -> list[StageName]:
        return [stage for stage in STAGES if stage in stages]

    @model_validator(mode="after")
    def _named(self) -> Self:
        # Trying one's own data after the sample starts a new run, where one fixed name would be refused.
        source = self.data.source
        if not self.name:
            plain = source in ("sample", "synthetic", "pile")
            self.name = str(source) if plain else f"run-{fingerprint(source)[:6]}"
        return self

    @model_validator(mode="after")
    def _ends_with_a_rehearsal(self) -> Self:
        # A rehearsal leaves no checkpoint for the later stages.
        if self.train.rehearse and "train" in self.stages:
            self.stages = self.stages[: self.stages.index("train") + 1]
        return self

    def shown(self) -> dict[str, Any]:
        """For printing and storing: without any password or signature that an address holds."""
        return self.model_dump(mode="json", context=SHOWN)

    @classmethod
    def for_data(cls, data: DataSettings) -> Self:
        """A run that only prepares this data."""
        return cls(name=f"data-{fingerprint(data)[:6]}", stages=["download", "tokenize"], data=data)
