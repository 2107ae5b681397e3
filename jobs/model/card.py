"""The model card: what a converted model was trained on, how, and with what results."""

import json
import re
from collections.abc import Iterator, Mapping

from jobs.contract.model import ConvertedModel, ConvertJob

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
_NO_TOKENIZER = "It was trained without a tokenizer, so it takes and gives token ids.\n"


def model_card(job: ConvertJob, model: ConvertedModel) -> str:
    checkpoint, corpus = job.checkpoint, job.corpus
    losses = checkpoint.recent_losses
    data = {
        **job.data,
        "vocabulary": job.vocab_size,
        "documents": corpus.documents or None,
        "tokens": corpus.tokens or None,
        "tokens seen": job.trained.tokens_seen * checkpoint.step // max(1, job.trained.steps),
    }
    results = {
        "first training loss": job.trained.first_loss,
        "training loss at this step": sum(losses) / len(losses) if losses else None,
        "validation loss": checkpoint.validation_loss,
        "relative error of the logits, against the checkpoint": model.logit_error,
    }
    sections = [
        _HEADER,
        f"# {_text(job.name)}\n",
        f"A `{model.model_type}` base model of {model.parameters:,} parameters in {model.dtype}, from step "
        f"{checkpoint.step:,} of {job.trained.steps:,}. It is not tuned to follow instructions.\n",
        _USAGE if corpus.tokenizer_dir else _NO_TOKENIZER,
        table("Data", data),
        table("Settings", {"engine": checkpoint.engine, **dict(_flatten(job.trained.recipe))}),
        table("Results", results),
    ]
    return "\n".join(sections)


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
