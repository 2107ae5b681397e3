"""The model card: what a converted model was trained on, how, and with what results."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from jobs.contract.model import STARTED_FROM, ConvertedModel, ConvertJob
from jobs.contract.provenance import PROVENANCE, Environment, Provenance
from jobs.contract.recipe import Recipe
from jobs.contract.tokenizer_files import is_hub_id

CARD = "README.md"
_HEADER = """\
---
library_name: transformers
pipeline_tag: text-generation
---
"""
_USAGE = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
```
"""
_ALIGNED = {
    "dpo": " It is aligned on preference pairs, by DPO.",
    "reward": " It is a reward model, which scores a chat and writes no text.",
    "grpo": " It is aligned on rewards, by GRPO.",
}
_MAIN_PACKAGES = ("torch", "transformers")
_NO_TOKENIZER = "It was trained without a tokenizer, so it takes and gives token ids.\n"
_UNUSED_AT_0 = ("cooldown_steps", "from_step", "from_lr", "rewarms", "timed_cooldown")
_ADDRESS = re.compile(r"(https?|s3|hf)://")
_NOT_FROM_THE_CONFIG = re.compile(
    r"_.*|.*name_or_path|vocab_size|(bos|eos|pad)_token_id|(torch_)?dtype|architectures|transformers_version"
)
"""Keys that training or conversion sets itself, or that tell where the config once lay."""


def model_card(job: ConvertJob, model: ConvertedModel, has_tokenizer: bool) -> str:
    recipe = Recipe.model_validate(job.trained.recipe)
    forked_at = job.checkpoint.first_step or job.trained.first_step
    origin = f" It was forked from another run at step {forked_at:,}." if forked_at else ""
    if parts := job.checkpoint.averaged:
        origin += f" Its weights are the mean of {_text(', '.join(parts))}."
    settings = {
        "engine": job.checkpoint.engine,
        **job.trained.recipe,
        "model": _shape(recipe, job.vocab_size),
        "optimizer": {
            name: value
            for name, value in recipe.optimizer
            if (value or name not in _UNUSED_AT_0) and (name != "momentum" or recipe.optimizer.name == "muon")
        },
    }
    is_ours, is_chat = not job.checkpoint.is_from_script, bool(job.corpus.shard_rows)
    is_base = is_ours and not is_chat and STARTED_FROM not in job.data
    kind = "base model" if is_base else "model"
    tuning = " It is not tuned to follow instructions." if is_base else " It is tuned on chats." * is_chat
    usage = _USAGE.replace("CausalLM", "SequenceClassification") if job.checkpoint.is_reward_model else _USAGE
    if alignment := job.checkpoint.alignment:
        tuning = _ALIGNED[alignment.method]
    sections = [
        _HEADER,
        f"# {_text(job.name)}\n",
        f"A `{model.model_type}` {kind} of {model.parameters:,} parameters in {model.dtype}, from step "
        f"{job.checkpoint.step:,} of {job.trained.steps:,}.{origin}{tuning}\n",
        usage if has_tokenizer else _NO_TOKENIZER,
        # What a user's own trainer did with the data and the recipe isn't known.
        *[table("Data", _data(job, recipe, forked_at)), table("Settings", dict(_flatten(settings)))]
        * is_ours,
        table("Results", _results(job, model)),
        *([_provenance(job.provenance)] if job.provenance else []),
    ]
    return "\n".join(sections)


def _data(job: ConvertJob, recipe: Recipe, forked_at: int) -> dict[str, object]:
    # The parent's batches may have been of another size, and of other data.
    seen = "tokens seen since the fork" if forked_at else "tokens seen"
    return {
        **{row: _without_folders(row, value) for row, value in job.data.items()},
        "vocabulary": job.vocab_size,
        "documents": job.corpus.documents or None,
        "tokens": job.corpus.tokens or None,
        seen: None if job.corpus.shard_rows else (job.checkpoint.step - forked_at) * recipe.tokens_per_step,
    }


def _without_folders(row: str, places: str) -> str:
    """A card gets published, and the cluster's paths are nobody else's business."""
    if row in ("tokenizer", STARTED_FROM) and is_hub_id(places):
        return places
    names = (place if _ADDRESS.match(place) else PurePosixPath(place).name for place in places.split(", "))
    return ", ".join(dict.fromkeys(names))


def _shape(recipe: Recipe, vocab_size: int) -> dict[str, object]:
    """Return only the settings that made this model, since a recipe has values for the others too."""
    shape = recipe.model
    if isinstance(shape.config, dict):
        return {"context": shape.context, "vocab_size": vocab_size, "config": _as_trained(shape.config)}
    unused = {"rotary_base"} if shape.architecture == "gpt" else set()
    unused |= {name for name in ("head_dim", "sliding_window") if not getattr(shape, name)}
    unused |= set() if shape.experts else {"experts", "experts_per_token"}
    unused |= set() if shape.yarn_factor > 1 else {"yarn_factor", "yarn_context"}
    return shape.model_dump(exclude=unused) | {"vocab_size": vocab_size}


def _as_trained(config: dict[str, object]) -> dict[str, object]:
    return {
        key: _as_trained(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _NOT_FROM_THE_CONFIG.fullmatch(key)
    }


def _results(job: ConvertJob, model: ConvertedModel) -> dict[str, object]:
    losses, first, alignment = job.checkpoint.recent_losses, job.trained.first_loss, job.checkpoint.alignment
    return {
        "first training loss": first if math.isfinite(first) else None,
        f"training loss, mean of the last {len(losses)} steps": sum(losses) / len(losses) if losses else None,
        "validation loss": job.checkpoint.validation_loss,
        **{f"held-out {name}": score for name, score in (alignment.last if alignment else {}).items()},
        "relative error of the logits, against the checkpoint": model.logit_error,
    }


def _provenance(known: Provenance) -> str:
    files = [file for corpus in known.corpora for file in corpus.files]
    last = known.environments[-1] if known.environments else Environment()
    devices = f"{last.gpus_per_node} x {last.gpu or 'GPU'}" if last.gpus_per_node else f"{last.machine} CPUs"
    rows = {
        "parents": "; ".join(f"{e.relation} {e.name}" + f"@{e.step}" * bool(e.step) for e in known.parents),
        "source files with a SHA-256": files and f"{sum(bool(f.sha256) for f in files):,} of {len(files):,}",
        "sequences seen": _counted([known.sequences_seen]),
        "documents removed": _counted(corpus.removed for corpus in known.corpora),
        "redacted": _counted(corpus.redacted for corpus in known.corpora),
        "skipped batches": sum(known.skipped_batches.values()),
        "pretrain-flows": last.pretrain_flows,
        **{name: last.packages.get(name) for name in _MAIN_PACKAGES},
        "image": last.image,
        "platform": known.platform,
        "hardware": last.nodes and f"{last.nodes} x node with {devices}",
        "GPU-hours": known.gpu_hours,
        "node-hours": known.node_hours,
    }
    summary = table("Provenance", {name: value for name, value in rows.items() if value})
    return f"{summary}\n`{PROVENANCE}` has each file's hash, all settings and all packages.\n"


def _counted(parts: Iterable[dict[str, int]]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sum(map(Counter, parts), Counter[str]()).items())


def table(title: str, rows: Mapping[str, object]) -> str:
    lines = [
        f"| {_text(name)} | {_text(value)} |\n" for name, value in rows.items() if value not in (None, "")
    ]
    return f"## {title}\n\n| | |\n|---|---|\n{''.join(lines)}"


def _flatten(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, bool | list):
        value = json.dumps(value)
    if isinstance(value, int):
        return f"{value:,}"
    return re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))
