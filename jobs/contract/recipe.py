"""A recipe: the model, the optimizer and the batch, with every value settled."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Optional

from pydantic import BaseModel, Field, create_model

from jobs.contract.errors import Mistake
from jobs.contract.fingerprints import FirstDefault
from jobs.contract.optimizers import DERIVED, Optimizer
from jobs.contract.roles import ALL, BUILT_IN, NOT_NEMO, ON_TRANSFORMERS, identity
from jobs.contract.settings import Settings

VOCABULARY_MULTIPLE = 128
"""Embeddings are padded to this, whatever the layout, so that a checkpoint fits every layout."""
LOGITS_AT_ONCE = 1 << 29
"""The most that the torch engine's loss holds on a GPU."""
PRETRAINED = "_pretrained"
"""Marks the config of `train.init_from`."""
CONFIG_SIZES = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim"),
    "vocab_size": ("vocab_size",),
    "tie_embeddings": ("tie_word_embeddings",),
}
"""What transformers' configs call the sizes that the estimates need."""
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_FAMILIES = {"gpt": "gpt_bigcode", "gpt_improved": "stablelm"}
RECIPES_OPTIONS = ("document_masking", "z_loss")
"""Settings whose `auto` is the recipe's value. Unlike with its sizes, a 0 of the user's counts."""
FULL_ATTENTION_EVERY = 4
"""With a sliding window, every so many layers look at the whole sequence."""


class Parameters(BaseModel):
    """How many a model has, and where."""

    in_blocks: int
    outer: int
    in_experts: int = 0
    """Of those in the blocks."""
    idle: int = 0
    """Of the experts': those that a token isn't routed to."""
    looked_up: int = 0
    """Of the outer ones: embeddings that take no arithmetic."""

    @property
    def total(self) -> int:
        return self.in_blocks + self.outer

    @property
    def multiplied(self) -> int:
        return self.total - self.idle - self.looked_up


class Census(BaseModel):
    """A transformers config's true sizes, counted at the two smallest padded vocabularies."""

    layers: int
    hidden: int
    smallest: Parameters
    next_larger: Parameters
    unknown_keys: dict[str, str] = {}
    """Those that its family doesn't read, each with the key that was likely meant, if any."""

    def count(self, vocab_size: int) -> Parameters:
        more = padded_vocabulary(vocab_size) // VOCABULARY_MULTIPLE - 1
        larger = dict(self.next_larger)
        return Parameters(**{name: size + more * (larger[name] - size) for name, size in self.smallest})


class ModelShape(Settings):
    """The model."""

    architecture: Literal["gpt", "gpt_improved", "llama", "qwen3", "olmo3"] = identity(
        "llama",
        BUILT_IN,
        description="gpt is GPT-3. gpt_improved adds SwiGLU and rotary embeddings, and drops biases. "
        "qwen3 is Llama with QK-norm. olmo3 also normalizes each layer's output in place of its input.",
    )
    layers: int = identity(2, BUILT_IN, ge=1, description="Transformer blocks.")
    hidden: int = identity(128, BUILT_IN, ge=1, description="The width of the residual stream.")
    heads: int = identity(4, BUILT_IN, ge=1, description="Attention heads.")
    kv_heads: int = identity(0, BUILT_IN, ge=0, description="Key and value heads. 0: as many as `heads`.")
    head_dim: int = identity(0, NOT_NEMO, ge=0, description="A head's width. 0: `hidden / heads`.")
    ffn: int = identity(
        0,
        BUILT_IN,
        ge=0,
        description="The width of the feed-forward layer, or of each expert. 0: four times `hidden`.",
    )
    experts: int = identity(
        0, NOT_NEMO, ge=0, description="Experts in each block, for qwen3. 0: it is dense."
    )
    experts_per_token: int = identity(2, NOT_NEMO, ge=1, description="How many of them a token is routed to.")
    sliding_window: int = identity(
        0,
        ON_TRANSFORMERS,
        ge=0,
        description="For olmo3: how far three layers in four look back. 0: all the way.",
    )
    context: int = identity(128, ALL, ge=2, description="Tokens in a sequence.")
    vocab_size: int = identity(
        50257,
        BUILT_IN,
        ge=2,
        description="The vocabulary of synthetic data. Real data takes its tokenizer's.",
    )
    dropout: float = identity(
        0.0, BUILT_IN, ge=0, lt=1, description="Dropout on attention, and for gpt on residuals too."
    )
    init_std: float = identity(
        0.02, BUILT_IN, gt=0, description="The standard deviation of the initial weights."
    )
    rotary_base: float = identity(
        10000.0, BUILT_IN, gt=0, description="The base of rotary position embeddings."
    )
    yarn_factor: float = identity(
        1.0, NOT_NEMO, ge=1, description="Stretch the rotary embeddings so many times, with YaRN."
    )
    yarn_context: int = identity(
        0, NOT_NEMO, ge=0, description="The context that YaRN stretches. 0: the parent's or the base model's."
    )
    norm_epsilon: float = identity(
        1e-5, BUILT_IN, gt=0, description="The epsilon of the normalization layers."
    )
    tie_embeddings: bool = identity(
        False, BUILT_IN, description="The output layer shares the embedding's weights."
    )
    config: str | dict[str, Any] = identity(
        "",
        NOT_NEMO,
        description="Any transformers causal-LM config, in place of all above but `context`, `rotary_base` "
        "and YaRN: "
        "its keys with `model_type`, or the path of a config.json on the flow's machine.",
    )

    @property
    def is_pretrained(self) -> bool:
        """Whether the config is a published model's, whose vocabulary and special tokens stay as they are."""
        return isinstance(self.config, dict) and PRETRAINED in self.config

    @property
    def is_llama_like(self) -> bool:
        """Whether the blocks have Llama's layers, and the logits are the output layer's own."""
        return self.config["model_type"] in _LLAMA_LIKE if isinstance(self.config, dict) else False

    @property
    def family(self) -> str:
        """transformers' `model_type` for the model that is trained."""
        if isinstance(self.config, dict):
            return str(self.config["model_type"])
        return "qwen3_moe" if self.experts else _FAMILIES.get(self.architecture, self.architecture)

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim or self.hidden

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_width

    @property
    def windowed_layers(self) -> int:
        return self.layers - self.layers // FULL_ATTENTION_EVERY if self.sliding_window else 0

    @property
    def attention_parameters(self) -> int:
        """The number of parameters in one layer's attention matrices."""
        return 2 * self.hidden * (self.query_width + self.key_width)

    def feed_forward_parameters(self, width: int) -> int:
        is_gpt = self.architecture == "gpt"
        return 2 * self.hidden * width + self.hidden + width if is_gpt else 3 * self.hidden * width

    def count(self, vocab_size: int) -> Parameters:
        """Exact for the built-in architectures, and an estimate for any other config."""
        vectors = {"gpt": 8, "gpt_improved": 4}.get(self.architecture, 2) * self.hidden
        qk_norms = {"qwen3": 2 * self.head_width, "olmo3": self.query_width + self.key_width}
        router, feed_forward = self.experts * self.hidden, self.feed_forward_parameters(self.ffn)
        layer = self.attention_parameters + vectors + qk_norms.get(self.architecture, 0) + router
        output = padded_vocabulary(vocab_size) * self.hidden
        positions = self.context * self.hidden if self.architecture == "gpt" else 0
        looked_up = positions + (0 if self.tie_embeddings else output)
        last_norm = self.hidden * (2 if self.architecture in ("gpt", "gpt_improved") else 1)
        return Parameters(
            in_blocks=self.layers * (layer + max(1, self.experts) * feed_forward),
            outer=output + looked_up + last_norm,
            in_experts=self.layers * self.experts * feed_forward,
            idle=self.layers * max(0, self.experts - self.experts_per_token) * feed_forward,
            looked_up=looked_up,
        )

    def parameters(self, vocab_size: int) -> int:
        return self.count(vocab_size).total

    def flops_per_token(self, parameters: Parameters) -> int:
        """Forward and backward, as the PaLM paper counts them."""
        windowed = self.windowed_layers
        seen = (self.layers - windowed) * self.context + windowed * min(self.sliding_window, self.context)
        return 6 * parameters.multiplied + 12 * self.query_width * seen


class Recipe(Settings):
    """A recipe file. Once resolved, it has the run's overrides, and no 0 that stands for another value."""

    model: ModelShape = ModelShape()
    optimizer: Optimizer = Optimizer()
    global_batch_size: int = Field(ge=1)
    micro_batch_size: int = Field(ge=1)
    max_steps: int = Field(ge=1)
    split: list[float] = [99990, 8, 2]
    """The shares of training, validation and test data. They add up to 1 once resolved."""
    tensor_parallel: int = Field(1, ge=1)
    pipeline_parallel: int = Field(1, ge=1)
    context_parallel: int = Field(1, ge=1)
    expert_parallel: int = Field(1, ge=1)
    document_masking: bool = False
    z_loss: float = Field(0, ge=0)
    checkpoint_every: Annotated[int | str, FirstDefault("30m")] = "auto"
    """Steps, a duration with its unit, or auto."""
    validate_every: int = Field(2000, ge=1)
    validation_batches: int = Field(10, ge=1)
    validation_batch_tokens: int = Field(0, ge=0)
    """The size of each. In a file, 0 is the file's own batch, whatever a run overrides.

    Once resolved, 0 marks a run that began with validations of its own batch, in the order of its own seed.
    """

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.model.context

    @property
    def takes_chunked_loss(self) -> bool:
        """Whether the torch engine computes the loss in chunks.

        Models that always made whole logits still do, since the two round differently.
        """
        model, is_split = self.model, self.tensor_parallel * self.context_parallel > 1
        return not model.config or (model.is_llama_like and (model.is_pretrained or is_split))

    @property
    def validation_sequences(self) -> int:
        """The most that a validation takes."""
        tokens = self.validation_batches * (self.validation_batch_tokens or self.tokens_per_step)
        return -(-tokens // self.model.context)


def refuse_unknown_keys(config: dict[str, Any], unknown: dict[str, str]) -> None:
    for key, meant in unknown.items():
        raise Mistake(
            f'train.model.config: a {config["model_type"]} model has no "{key}", so it would be ignored.'
            + (f' Did you mean "{meant}"?' if meant else " Remove it.")
        )


def yarn_keys(factor: float, original: int) -> dict[str, Any]:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


def padded_vocabulary(vocab_size: int) -> int:
    return -(-vocab_size // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE


def _overrides(name: str, settings: type[Settings]) -> Any:
    """The same keys, each of which may be left out to keep the recipe's value."""
    fields: dict[str, Any] = {}
    for key, field in settings.model_fields.items():
        if DERIVED in field.metadata:
            continue
        checked: Any = Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
        fields[key] = (Optional[checked], Field(None, description=field.description))  # noqa: UP045
    summary = f"{settings.__doc__} A key that is left out keeps the recipe's value."
    return create_model(name, __base__=Settings, __doc__=summary, __module__=__name__, **fields)


if TYPE_CHECKING:
    ModelOverrides = Settings
    OptimizerOverrides = Settings
else:
    ModelOverrides = _overrides("ModelOverrides", ModelShape)
    OptimizerOverrides = _overrides("OptimizerOverrides", Optimizer)
