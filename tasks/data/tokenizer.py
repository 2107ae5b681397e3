"""Find the tokenizer that `data.tokenizer` names, and the template that turns a run's chats into text."""

import hashlib
import json
import posixpath
from collections.abc import Collection
from importlib.resources import files as packaged

from pydantic import Field

from jobs.contract.data import GPT2, DataSettings
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from jobs.contract.shards import StoredTokenizer
from jobs.contract.suggest import did_you_mean
from jobs.contract.tiktoken_rules import TiktokenRule, find_rule, is_tiktoken
from jobs.contract.tokenizer_files import CHAT_TEMPLATE, choose_files, is_hub_id
from tasks.data.paths import missing
from tasks.data.sources import SAMPLE, kind_of
from tasks.lineage.base_model import Base, base_model
from tasks.lineage.past import past_of
from tasks.runtime.run import Run

_TRAIN = "train"
_SAMPLE_VOCABULARY, _USUAL_VOCABULARY = 2048, 32768
_LARGEST_FILE = 200_000_000
_LARGEST_TEMPLATE = 1 << 20


class TokenizerSource(Record):
    identity: str
    """Readable, and the same wherever its files lie."""
    files: list[str] = Field(default_factory=list)
    digests: list[str] = Field(default_factory=list)
    """The SHA-256 of each of `files`."""
    template_digest: str = ""
    """Of the chat template's own file, by which alone a base model and its tuned one may differ."""
    tiktoken_rule: TiktokenRule | None = None
    hub_id: str = ""
    vocab_size: int = 0
    """Set for one that is trained."""


def tokenizer_name(data: DataSettings) -> str:
    if data.tokenizer != "auto":
        return data.tokenizer
    return _TRAIN if kind_of(data) == SAMPLE or data.vocab_size else GPT2


def find_tokenizer(run: Run) -> TokenizerSource:
    data = run.settings.data
    if data.tokenizer == "auto" and not data.vocab_size and (base := base_model(run)):
        return tokenizer_of(run, base)
    name = tokenizer_name(data)
    if name == _TRAIN and run.settings.train.init_from and (data.tokenizer == _TRAIN or data.vocab_size):
        raise Mistake(
            "train.init_from brings its own tokenizer. Leave out data.tokenizer and data.vocab_size."
        )
    if name == _TRAIN:
        size = data.vocab_size or (_SAMPLE_VOCABULARY if kind_of(data) == SAMPLE else _USUAL_VOCABULARY)
        return TokenizerSource(identity=f"trained, {size} tokens", vocab_size=size)
    return _named(run, name)


def tokenizer_of(run: Run, base: Base) -> TokenizerSource:
    if base.hub_id:
        return TokenizerSource(identity=base.tokenizer, hub_id=base.tokenizer)
    return _named(run, base.tokenizer)


def _named(run: Run, name: str) -> TokenizerSource:
    path = run.cluster.locate(name)
    if info := run.files.stat(path):
        folder, named = (path, "") if info.is_folder else posixpath.split(path)
        listed = run.files.list(folder)
        files = choose_files(folder, listed, named)
        if listed[posixpath.basename(files[0])].size > _LARGEST_FILE:
            raise Mistake(f"data.tokenizer: {files[0]} is too large to be a tokenizer.")
        return _of_files(run, files, listed.keys())
    if (
        name.isalpha()
        and len(name) <= len(_TRAIN) + 2
        and (suggestion := did_you_mean(name, [_TRAIN, "auto"]))
    ):
        raise Mistake(f'data.tokenizer: "{name}" is no tokenizer.{suggestion}')
    if is_hub_id(name):
        return TokenizerSource(identity=name, hub_id=name)
    if run.dry:
        return TokenizerSource(identity=path, files=[path])
    raise Mistake(f"data.tokenizer: {missing(run.files, path)}", Cause.MISSING_INPUT)


def _of_files(run: Run, files: list[str], beside: Collection[str]) -> TokenizerSource:
    contents = [run.files.read(file) or b"" for file in files]
    digests = [hashlib.sha256(content).hexdigest() for content in contents]
    source = TokenizerSource(identity=f"files {fingerprint(digests)}", files=files, digests=digests)
    if CHAT_TEMPLATE in beside:
        template = run.files.read(posixpath.join(posixpath.dirname(files[0]), CHAT_TEMPLATE)) or b""
        source.template_digest = hashlib.sha256(template).hexdigest()
    if not is_tiktoken(contents[0]):
        return source
    # A run that began with Llama 3's rule keeps it.
    source.tiktoken_rule, begun = TiktokenRule(), past_of(run).begun
    if not (begun and begun.data.get("data.tokenizer") == source.identity):
        folder = posixpath.dirname(files[0])
        rule = find_rule(
            files[0], beside, lambda name: run.files.read(f"{folder}/{name}", 0, _LARGEST_FILE) or b""
        )
        source.tiktoken_rule = rule
        source.identity += f", split by {fingerprint(rule)}" * bool(rule.pattern)
    return source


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
    """Empty for text, and where a model that has none is aligned, since it has never seen ChatML."""
    if run.settings.data.format == "text":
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
    if template := config.get("chat_template"):
        return str(template)
    if run.settings.data.format != "chat":
        return ""
    chatml = packaged("data").joinpath("templates/chatml.jinja").read_text("utf-8")
    return "{{- bos_token -}}\n" * (tokenizer.start_id is not None) + chatml
