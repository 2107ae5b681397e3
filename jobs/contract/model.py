"""Settings and records of conversion, evaluation and export, and what their programs are told."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from jobs.contract.data import Corpus
from jobs.contract.fingerprints import UNFINGERPRINTED
from jobs.contract.paths import StoredPath
from jobs.contract.provenance import Provenance
from jobs.contract.recipe import Recipe
from jobs.contract.records import FileSizes, Record
from jobs.contract.settings import CommaSeparated, Endpoint, Settings, check_bucket
from jobs.contract.train import Checkpoint, TrainedModel, TrainJob, vocabulary_of

LAUNCHER_TASKS = ("lambada_openai", "boolq", "race", "piqa", "hellaswag", "winogrande", "wikitext")
HELD_OUT_METRICS = ("loss", "perplexity", "bits_per_byte")
MANIFEST = "manifest.json"
HUB = "hf://"
STARTED_FROM = "started from"
"""The row of the model card that names `train.init_from`."""
FOLDER_LAYOUT = 1
"""The version of a converted model's files. Release 0.1.0's, 0, is misread by transformers 4."""
ADAPTER = "adapter"
"""In a converted model's folder: its LoRA adapter alone."""

Format = Literal["onnx", "triton", "gguf", "huggingface"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
OnnxDtype = Literal["float32", "float16"]
GgufDtype = Literal["auto", "float32", "bfloat16", "float16", "q8_0"]
TritonBackend = Literal["onnxruntime", "vllm"]


def _which_checkpoint(value: Any) -> Any:
    if value in ("latest", "best"):
        return value
    if step := re.fullmatch(r"(?:step-)?0*([1-9][0-9]*)", str(value)):
        return int(step[1])
    raise ValueError("give latest, best or a step's number")


def _without_repeats(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _expand_tasks(names: list[str]) -> list[str]:
    expanded = (LAUNCHER_TASKS if name == "launcher" else (name,) for name in names)
    return _without_repeats([task for tasks in expanded for task in tasks])


def _check_upload(address: str) -> str:
    if address.startswith(HUB) and not re.fullmatch(rf"{HUB}[\w.-]+/[\w.-]+/?", address):
        raise ValueError(f"write it as {HUB}OWNER/NAME")
    return address.rstrip("/") if address.startswith(HUB) else check_bucket(address)


class ConvertSettings(Settings):
    """Which checkpoint becomes a Hugging Face model, and how it is stored."""

    checkpoint: Annotated[int | str, BeforeValidator(_which_checkpoint)] = Field(
        "latest", description="latest, best (the lowest validation loss) or a step's number."
    )
    dtype: Dtype = Field("auto", description="The weights' type. auto: the one that training computed in.")
    shard_gb: float = Field(5, gt=0, description="The size at which another safetensors file begins.")
    tolerance: float = Field(
        0,
        ge=0,
        lt=1,
        description="The relative error allowed between the converted model's logits and the checkpoint's. "
        "0: 0.002 in float32 throughout, and 0.05 otherwise.",
    )


class HeldOutSettings(Settings):
    """The text on which loss is measured, and the sample that the model writes."""

    text: str = Field("", description="A UTF-8 text file on the cluster, in place of the held-out tokens.")
    max_tokens: int = Field(
        1_000_000, ge=0, description="The most tokens to score, spread evenly over the data. 0: all."
    )
    prompt: str = Field("The", min_length=1, description="The start of the sample that the model writes.")


class HarnessSettings(Settings):
    """Tasks of lm-evaluation-harness."""

    tasks: Annotated[list[str], CommaSeparated, AfterValidator(_expand_tasks)] = Field(
        [], description="lm-evaluation-harness tasks. `launcher` stands for the NeMo launcher's seven."
    )
    task_dir: str = Field("", description="A folder on the cluster with task files of your own.")
    few_shot: int = Field(-1, ge=-1, description="Examples in each prompt. -1: each task's own number.")
    limit: int = Field(0, ge=0, description="The most examples to take from each task. 0: all.")


class EvaluateSettings(HarnessSettings, HeldOutSettings):
    """How the converted model is measured, and what it must reach to be exported."""

    every: int = Field(0, ge=0, description="Also evaluate every so many steps, while training goes on.")
    batch_size: int = Field(8, ge=1, description="Sequences that are scored at once.")
    at_most: dict[str, float] = Field(
        {}, description="Export only if these results are no higher, such as {perplexity: 30}."
    )
    at_least: dict[str, float] = Field(
        {}, description="Export only if these results are no lower, such as {piqa/acc: 0.6}."
    )


class ExportSettings(Settings):
    """The formats to serve the model in, and where they go."""

    formats: Annotated[list[Format], CommaSeparated, AfterValidator(_without_repeats)] = Field(
        ["onnx"], description="Any of onnx, triton, gguf and huggingface (the converted model itself)."
    )
    onnx_dtype: OnnxDtype = Field("float32", description="The type that the ONNX graph computes in.")
    gguf_dtype: GgufDtype = Field(
        "auto", description="The type of the GGUF file's matrices. auto: the converted model's."
    )
    triton_backend: TritonBackend = Field("onnxruntime", description="The back end that Triton serves with.")
    upload: Annotated[str, AfterValidator(_check_upload)] = Field(
        "", description="An s3://BUCKET/PREFIX or hf://OWNER/NAME that takes the exports. Empty: no upload."
    )
    upload_endpoint: Endpoint = Field(
        "", description="The address of another store or hub. Empty: the usual."
    )
    public: bool = Field(False, description="Upload to a repository of the hub that everyone can read.")


class ConvertedModel(Record):
    """A Hugging Face folder that gave its checkpoint's reference outputs."""

    path: StoredPath
    fingerprint: str
    step: int
    model_type: str
    dtype: str
    parameters: int
    logit_error: float
    """Relative to the spread of the reference logits."""
    layout: Annotated[int, UNFINGERPRINTED] = 0
    """The `FOLDER_LAYOUT` that it was written in."""
    files: list[str] = []
    file_sizes: FileSizes = {}
    """By name. The card has none: its owner may edit it, and converting again would undo that."""
    sha256: Annotated[dict[str, str], UNFINGERPRINTED] = {}
    """Of the same files."""

    def paths(self) -> list[str]:
        return [f"{self.path}/{name}" for name in self.files] or [self.path]

    def sizes(self) -> dict[str, int | None]:
        return {f"{self.path}/{name}": self.file_sizes.get(name) for name in self.files}


class Evaluation(Record):
    """What was measured of a model."""

    results: dict[str, float] = {}
    """By the names that thresholds use: those of `HELD_OUT_METRICS`, and `TASK/METRIC`."""
    standard_errors: dict[str, float] = {}
    tokens: int = 0
    """How many the loss is a mean of."""
    source: StoredPath = ""
    """What those tokens were, for people: the path of a text file, or a few words."""
    sample: str = ""
    report: Annotated[StoredPath, UNFINGERPRINTED] = ""
    """The path of the harness's whole report."""
    report_size: Annotated[int | None, UNFINGERPRINTED] = None

    def paths(self) -> list[str]:
        return list(self.sizes())

    def sizes(self) -> dict[str, int | None]:
        return {self.report: self.report_size} if self.report else {}

    @property
    def loss(self) -> float | None:
        """The loss on the held-out data, if there was any."""
        return self.results.get("loss")

    @property
    def perplexity(self) -> float | None:
        return self.results.get("perplexity")


class FileSum(BaseModel):
    size: int
    sha256: str


class Manifest(Record):
    """`manifest.json`: every file of an export, by its path from the manifest's folder."""

    model: str
    step: int
    files: dict[str, FileSum]
    results: dict[str, float] = {}


class Exported(Record):
    """One format's folder."""

    path: StoredPath
    files: dict[str, FileSum] = {}
    checked: str = ""
    """How it was compared with the converted model, for people."""
    manifest_size: Annotated[int | None, UNFINGERPRINTED] = None
    layout: Annotated[int, UNFINGERPRINTED] = 0
    """That of the converted model."""

    def paths(self) -> list[str]:
        return list(self.sizes())

    def sizes(self) -> dict[str, int | None]:
        listed = {f"{self.path}/{name}": file.size for name, file in self.files.items()}
        return {**listed, f"{self.path}/{MANIFEST}": self.manifest_size}


class Uploaded(Record):
    address: str
    sent_bytes: int = 0
    """Less than the files' size where an earlier try had sent some."""


class ConvertJob(BaseModel):
    name: str = "model"
    output: str
    fingerprint: str = ""
    settings: ConvertSettings = ConvertSettings()
    checkpoint: Checkpoint
    trained: TrainedModel
    corpus: Corpus
    data: dict[str, str] = {}
    """Where the data came from, as rows of the model card."""
    generation: dict[str, Any] = {}
    """The base model's generation_config.json."""
    chat_template: str = ""
    """That of a base model which a run of ours tuned, for a model that has since seen only text."""
    provenance: Provenance | None = None

    @property
    def vocab_size(self) -> int:
        """The vocabulary's size before padding."""
        return vocabulary_of(Recipe.model_validate(self.trained.recipe), self.corpus)


class AverageJob(TrainJob):
    """It repeats the training job of its newest source, so that the average's folder reads like any run's."""

    sources: dict[str, ConvertJob]
    """By `NAME@STEP`, with the newest last."""


class BaselineJob(BaseModel):
    """A published model, in `folder` or on the hub."""

    output: str
    fingerprint: str
    folder: str = ""
    hub_id: str = ""
    commit: str = ""


class StartingWeightsJob(BaseModel):
    """One of `folder`, `hub_id` and `run` says where the model is."""

    output: str
    folder: str = ""
    hub_id: str = ""
    commit: str = ""
    run: ConvertJob | None = None
    positions: dict[str, Any] = {}
    """The config's keys for RoPE, if the run changes them. The reference outputs then follow those."""


class TensorBoardTarget(BaseModel):
    """Where an evaluation's results go in TensorBoard."""

    folder: str
    step: int


class GenerateSettings(Settings):
    """How a prompt is continued."""

    prompt: str = Field(min_length=1, description="The text to go on from.")
    max_tokens: int = Field(100, ge=1, description="The most tokens to add.")
    temperature: float = Field(0.8, ge=0, description="0 takes the likeliest token each time.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seeds the sampling.")


class GenerateJob(BaseModel):
    model: str
    settings: GenerateSettings
    context: int
    chat: bool = False
    """The prompt is a user's message."""


class Generated(Record):
    text: str = ""
    """Without the prompt."""


class HeldOutJob(BaseModel):
    model: str
    """A folder, or by hand a hub id."""
    settings: HeldOutSettings = HeldOutSettings()
    batch_size: int = 8
    context: int = 0
    """The length of the windows that are scored. 0: the longest that the model takes."""
    corpus: Corpus | None = None
    split: list[float] = []
    weights: list[float] = []
    """Of each corpus of a mixture, or else of each shard. Empty: every token counts alike."""
    is_baseline: bool = False
    """The model wasn't trained on `corpus`, and reads its text with a tokenizer of its own."""
    tensorboard: TensorBoardTarget | None = None


class HarnessJob(BaseModel):
    model: str
    output: str
    """Takes the harness's whole report."""
    settings: HarnessSettings
    batch_size: int = 8
    context: int = 0
    """Longer prompts are cut to this. 0: the longest that the model takes."""
    tensorboard: TensorBoardTarget | None = None


class ExportJob(BaseModel):
    name: str = "model"
    output: str
    model: ConvertedModel
    settings: ExportSettings = ExportSettings()
    onnx: Exported | None = None
    """What Triton's ONNX Runtime back end serves."""
    results: dict[str, float] = {}
    """The evaluation's, for the model card."""


class UploadJob(BaseModel):
    address: str
    endpoint: str = ""
    manifest: Manifest
    sources: dict[str, str]
    """Where each of the manifest's files is on the disk."""
    public: bool = False
