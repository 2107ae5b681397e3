"""Which template turns a run's chats into text."""

import json

from jobs.contract.errors import Mistake
from jobs.contract.shards import StoredTokenizer
from tasks.lineage.base_model import base_model
from tasks.runtime.run import Run

_LARGEST_TEMPLATE = 1 << 20


def given_template(run: Run) -> str:
    """Return the template that `data.chat_template` holds or names, or nothing if that isn't set."""
    given = run.settings.data.chat_template
    if not given or "{{" in given:
        return given
    content = run.files.read(path := run.cluster.locate(given), 0, _LARGEST_TEMPLATE) or b""
    if b"{{" not in content or len(content) == _LARGEST_TEMPLATE:
        raise Mistake(f"data.chat_template: {path} is no Jinja template on the cluster.")
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def chat_template(run: Run, tokenizer: StoredTokenizer) -> str:
    """Empty for data that isn't chats."""
    if run.settings.data.format != "chat":
        return ""
    if run.dry:
        return run.settings.data.chat_template or "<the tokenizer's template>"
    return run.once(
        ("chat template", tokenizer.folder), lambda: given_template(run) or _inherited(run, tokenizer)
    )


def _inherited(run: Run, tokenizer: StoredTokenizer) -> str:
    if (base := base_model(run)) and base.corpus and base.corpus.chat_template:
        return base.corpus.chat_template
    config = json.loads(run.files.read(f"{tokenizer.folder}/tokenizer_config.json") or b"{}")
    if not (template := config.get("chat_template")):
        raise Mistake("the tokenizer has no chat template. Give one in data.chat_template.")
    return str(template)
