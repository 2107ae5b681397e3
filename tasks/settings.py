"""The run file."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, WithJsonSchema, field_validator, model_serializer, model_validator
from pydantic.json_schema import SkipJsonSchema

from blocks.job import Resources
from blocks.settings import VariableName
from jobs.contract.data import SHOWN, DataSettings
from jobs.contract.fingerprints import fingerprint
from jobs.contract.model import ConvertSettings, EvaluateSettings, ExportSettings
from jobs.contract.settings import CommaSeparated, SecretReference, Settings
from jobs.contract.suggest import did_you_mean
from jobs.contract.train_settings import TrainSettings
from jobs.contract.validation import ValidationSettings
from tasks.stages import STAGES

SWEEP_SUFFIX = "-sweep"
_MOST_RUNS = 256
REFERENCE = re.compile(r"(?<![${])\{([A-Za-z][\w-]*)\.(\w+)\}")
# Prefect's form offers the built-in stages, and custom ones run with the stage that they follow.
_AnyStage = Annotated[str, WithJsonSchema({"type": "string", "enum": list(STAGES)})]


def _check_known(key: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise ValueError(f'{key}: "{name}" is not one of {", ".join(known)}.{did_you_mean(name, known)}')


class StageResources(Resources):
    """What one stage's jobs ask for, over the cluster's own."""

    @model_serializer(mode="wrap")
    def _only_given(self, dump: Any):  # type: ignore[no-untyped-def]  # A return type would replace the schema.
        # Written out and read back, a default would pass for an override of the cluster's value.
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


def _check_job_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,62}", name):
        raise ValueError("use at most 63 letters, digits, dashes and underscores, with a letter first")
    if name in (*STAGES, "packages", "init", "mirror"):
        raise ValueError(f'"{name}" is a built-in stage; choose another name')
    return name


class JobName(Settings):
    name: Annotated[str, AfterValidator(_check_job_name)] = Field(description="Its name among the stages.")


class JobSettings(JobName):
    """A command of the user's own, as a job on the cluster."""

    run: list[str] = Field(
        min_length=1, description="The command, as a list of arguments. {python} is the jobs' interpreter."
    )
    files: list[str] = Field([], description="Files and folders of this machine, for its working folder.")
    files_from: str = Field("", description="Where `files` start from. By default, beside the run file.")
    nodes: int = Field(1, ge=1, description="The command runs once on each of this many nodes.")
    resources: StageResources = Field(
        StageResources(), description="Over the cluster's own. It gets GPUs only if gpus_per_node is given."
    )
    image: str = Field("", description="A container image, in place of the cluster's.")
    env: dict[VariableName, str] = Field({}, description="Variables for the command.")
    internet: bool = Field(False, description="It needs the internet, and runs where downloads do.")


class CustomStage(JobSettings):
    """A stage of the user's own. In `run`, {STAGE.OUTPUT} stands for an output, as --json names them."""

    after: str = Field(description="The stage that it follows: a built-in one, or a custom one above it.")

    def references(self) -> list[tuple[str, str]]:
        """All that looks like a stage and an output, though it may be the command's own text."""
        return [found.groups() for word in self.run for found in REFERENCE.finditer(word)]  # type: ignore[misc]


class SweepSettings(Settings):
    """A run for each combination of some settings' values."""

    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(
        {}, description="The values for each key, such as {train.optimizer.lr: [3e-4, 6e-4]}."
    )
    at_once: int = Field(2, ge=1, description="The most runs that are under way at once.")
    labels: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.+-]{0,59}$")]] = Field(
        [], description="What ends each run's name, in the grid's order. Empty: its values."
    )

    @model_validator(mode="after")
    def _is_a_grid(self) -> Self:
        if (count := math.prod(map(len, self.vary.values()))) > _MOST_RUNS:
            raise ValueError(f"that makes {count:,} runs, and a sweep takes at most {_MOST_RUNS}")
        if self.labels and len(self.labels) != count:
            raise ValueError(f"it has {len(self.labels)} labels for {count} runs")
        for key in self.vary:
            if key.partition(".")[0] in ("name", "cluster", "stages", "sweep", "teardown", "budget"):
                raise ValueError(f"{key} is the same for all runs of a sweep, so it can't be varied")
        return self


class BudgetSettings(Settings):
    """The most that a run may use over all of its jobs, spares included. The first that is reached counts."""

    gpu_hours: float = Field(0, ge=0, description="0: no limit.")
    node_hours: float = Field(0, ge=0, description="0: no limit.")
    cost: float = Field(0, ge=0, description="At the cluster's `node_hour_price`. 0: no limit.")

    @field_validator("*", mode="before")
    @classmethod
    def _is_plain(cls, value: Any) -> Any:
        if isinstance(value, bool) or re.fullmatch(r"[1-9]\d{0,2}\.\d\d0", str(value)):
            raise ValueError(
                f'"{value}" is unclear. Write a plain number with no thousands mark, such as 2500'
            )
        return value

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in self if limit}


class ForecastSettings(Settings):
    """The ladder of small runs that `forecast` trains."""

    share: float = Field(0.05, gt=0, le=0.5, description="Their compute, as a share of the run's.")
    runs: int = Field(
        6, ge=5, le=12, description="How many there are. Each has half the compute of the next."
    )


class RunSettings(Settings):
    """What to train, on which data, and what to make of it."""

    name: str = Field(
        "", description="The run's folder. The same name carries on. If empty, it is made from data.source."
    )
    # Prefect's form has a cluster picker in its place.
    cluster: SkipJsonSchema[str] = Field(
        "mock", description="A cluster file, a saved block (slurm-cluster/NAME) or mock."
    )
    stages: Annotated[list[_AnyStage], CommaSeparated] = Field(
        list(STAGES), min_length=1, description="The stages to run. They always run in the pipeline's order."
    )
    data: DataSettings = Field(DataSettings(), description="The text and the tokenizer.")
    train: TrainSettings = Field(TrainSettings(), description="The model and its training.")
    validation: ValidationSettings = Field(ValidationSettings(), description="The checks of the nodes.")
    convert: ConvertSettings = Field(ConvertSettings(), description="The Hugging Face folder.")
    evaluate: EvaluateSettings = Field(EvaluateSettings(), description="The measures of the model.")
    export: ExportSettings = Field(ExportSettings(), description="The formats for serving.")
    custom_stages: list[CustomStage] = Field([], description="Commands of your own, each after a stage.")
    # Prefect has a flow of its own for it.
    sweep: SkipJsonSchema[SweepSettings] = Field(SweepSettings(), description="Makes it a grid of runs.")
    resources: dict[_AnyStage, StageResources] = Field({}, description="By stage, over the cluster's own.")
    budget: BudgetSettings = Field(BudgetSettings(), description="Training cools down and ends within it.")
    forecast: SkipJsonSchema[ForecastSettings] = Field(
        ForecastSettings(), description="For `forecast` alone."
    )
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

    @model_validator(mode="after")
    def _as_written(self) -> Self:
        # A form's defaults would otherwise override a parent's values, or those that a run began with.
        if self.train.is_spelled_out:
            self.train = self.train.without_defaults()
        if self.data.is_spelled_out:
            self.data = self.data.without_defaults()
        lacking = [name for name, corpus in self.data.corpora.items() if not corpus.source]
        if lacking and not self.train.resume_from:
            raise ValueError(f"data.corpora.{lacking[0]}.source is missing")
        return self

    def completed(self) -> Self:
        """With what follows from the trl engine's method."""
        if self.train.engine != "trl":
            return self
        holds = "prompts" if self.train.trl.method == "grpo" else "pairs"
        update: dict[str, Any] = {"data": self.data.model_copy(update={"format": holds})}
        if self.train.trains_a_reward_model and self.export.formats == ExportSettings().formats:
            update["export"] = self.export.model_copy(update={"formats": ["huggingface"]})
        return self.model_copy(update=update)

    @model_validator(mode="after")
    def _stages_are_known(self) -> Self:
        known = list(STAGES)
        if "stages" not in self.model_fields_set:
            # The field's own default lacks those that have been registered since this module was imported.
            self.stages = list(STAGES)
        for name in self.resources:
            _check_known("resources", name, known)
        for custom in self.custom_stages:
            if custom.name in known:
                raise ValueError(f'custom_stages: two are named "{custom.name}"')
            _check_known(f"custom_stages: {custom.name}: after", custom.after, known)
            known.append(custom.name)
        for name in self.stages:
            _check_known("stages", name, known)
        self.stages = [name for name in known if name in self.stages]
        return self

    @model_validator(mode="after")
    def _named(self) -> Self:
        # Trying one's own data after the sample starts a new run, where one fixed name would be refused.
        source = [f"{name}={each.source}" for name, each in self.data.corpora.items()] or self.data.source
        if not self.name:
            plain = source in ("sample", "synthetic", "pile")
            self.name = str(source) if plain else f"run-{fingerprint(source)[:6]}"
        # A sweep has a folder of its own, beside that of any single run of the same file.
        if self.sweep.vary and not self.name.endswith(SWEEP_SUFFIX):
            self.name += SWEEP_SUFFIX
        return self

    @model_validator(mode="after")
    def _ends_with_a_rehearsal(self) -> Self:
        # A rehearsal leaves no checkpoint for the later stages.
        if self.train.rehearse and "train" in self.stages:
            self.stages = self.stages[: self.stages.index("train") + 1]
        return self

    def selects(self, stage: str) -> bool:
        """A custom stage runs if it is named or follows one that runs. A flow's own job always runs."""
        custom = next((each for each in self.custom_stages if each.name == stage), None)
        if stage == "curate":
            # Tokens can't be made without it, so lists of stages needn't name it.
            return bool(self.data.curate) and not {"curate", "tokenize"}.isdisjoint(self.stages)
        return stage in self.stages or (self.selects(custom.after) if custom else stage not in STAGES)

    def upstream_of(self, custom: CustomStage) -> list[str]:
        """The stages that it waits for."""
        known = {*STAGES, *(each.name for each in self.custom_stages[: self.custom_stages.index(custom)])}
        return list(
            dict.fromkeys([custom.after, *(name for name, _ in custom.references() if name in known)])
        )

    def _wanted(self) -> set[str]:
        """The stages that run, and those whose results the custom ones take."""
        wanted = set(self.stages)
        for custom in reversed(self.custom_stages):
            if custom.name in wanted or self.selects(custom.name):
                wanted |= {custom.name, *self.upstream_of(custom)}
        return wanted

    @property
    def last_stage(self) -> str:
        """The last built-in stage whose result is wanted."""
        return max(self._wanted().intersection(STAGES), key=STAGES.index)

    def reaches(self, stage: str) -> bool:
        """Whether the stage's result is wanted, for its own sake or a later stage's."""
        return stage in self._wanted() or stage in STAGES[: STAGES.index(self.last_stage)]

    def as_written(self) -> dict[str, Any]:
        """The keys of a run file that gives these settings."""
        is_whole = [stage for stage in self.stages if stage in STAGES] == STAGES
        return self.model_dump(mode="json", exclude_unset=True, exclude={"stages"} if is_whole else None)

    def shown(self, only_given: bool = False) -> dict[str, Any]:
        """Return the settings for printing and storing, without any password or signature in an address."""
        return self.model_dump(mode="json", context=SHOWN, exclude_unset=only_given)

    @classmethod
    def for_data(cls, data: DataSettings) -> Self:
        """A run that only prepares this data."""
        return cls(name=f"data-{fingerprint(data)[:6]}", stages=["download", "tokenize"], data=data)
