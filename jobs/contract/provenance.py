"""What a model was made from. It gets published, so it holds no secret and no path of the cluster."""

from typing import Any

from pydantic import BaseModel

from jobs.contract.records import Record

PROVENANCE = "provenance.json"
"""In a converted model's folder, a `Provenance`. In a run's folder, its `Ingredients`."""
ENVIRONMENT = "environment.json"
"""In the folder of each training job."""
IMAGE = "PF_IMAGE"
"""The name of the job's container image. Set by the flow."""


class Environment(Record):
    """What a training job ran on, as its first node saw that."""

    pretrain_flows: str = ""
    code: str = ""
    """The start of the SHA-256 of our jobs' code, which tells apart checkouts of one version."""
    image: str = ""
    python: str = ""
    packages: dict[str, str] = {}
    machine: str = ""
    gpu: str = ""
    driver: str = ""
    nodes: int = 0
    gpus_per_node: int = 0


class SourceSum(BaseModel):
    file: str
    bytes: int | None = None
    sha256: str | None = None
    """None for data that an earlier release prepared, and for tokens that the user brought."""


class CorpusProvenance(BaseModel):
    name: str
    tokens: int
    revision: str = ""
    """The commit of a data set on the hub."""
    files: list[SourceSum] = []
    token_digests: list[str] = []
    """The XXH3-128 of each shard's tokens."""
    removed: dict[str, int] = {}
    redacted: dict[str, int] = {}


class TokenizerProvenance(BaseModel):
    name: str = ""
    sha256: str = ""
    """Of the end token's id, a space and the stored tokenizer.json."""
    vocabulary: int = 0


class Parent(BaseModel):
    relation: str
    """`forked from`, `started from`, `mean of` or `rewarded by`."""
    name: str
    step: int | None = None
    revision: str = ""
    """A checkpoint's id, or a commit on the hub."""
    provenance: "Provenance | None" = None


class Ingredients(Record):
    """What is known when training starts. The run keeps it, since tokens and parents may be removed later."""

    corpus: str = ""
    """Stands for the tokens that this describes."""
    data_settings: dict[str, Any] = {}
    corpora: list[CorpusProvenance] = []
    tokenizer: TokenizerProvenance = TokenizerProvenance()
    parents: list[Parent] = []


class Provenance(Record):
    name: str
    step: int
    checkpoint: str
    """Its id."""
    pretrain_flows: str
    """The version that wrote this. Each environment has the one that trained."""
    settings: dict[str, Any] = {}
    parents: list[Parent] = []
    corpora: list[CorpusProvenance] = []
    mixture: list[dict[str, Any]] = []
    """The phases that the checkpoint has been through."""
    sequences_seen: dict[str, int] = {}
    """By corpus of a mixture."""
    tokenizer: TokenizerProvenance = TokenizerProvenance()
    skipped_batches: dict[int, int] = {}
    """By the step that they came before."""
    platform: str = ""
    environments: list[Environment] = []
    node_hours: float = 0
    gpu_hours: float = 0
    """Of this run's training jobs up to the checkpoint, failed ones included."""
    files: dict[str, str] = {}
    """The SHA-256 of the model's own files."""


Parent.model_rebuild()
