"""Load, fetch or train a tokenizer, and store it with the data."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from jobs.contract import program
from jobs.contract.atomic import write_atomically
from jobs.contract.errors import NO_NETWORK, Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement, ensure_newest
from jobs.contract.records import measure
from jobs.contract.shards import TOKENIZER_FILES, StoredTokenizer, TokenizerRequest
from jobs.contract.tiktoken_rules import TiktokenRule
from jobs.contract.tokenizer_files import (
    CHAT_TEMPLATE,
    CHATML_TOKENS,
    CONFIGS,
    PUBLISHED_START,
    choose_files,
    is_hub_id,
    is_model_file,
    tokenizer_digest,
)
from jobs.data.converters import convert_model
from jobs.data.curation.redaction import Redactor
from jobs.data.documents import Reader
from jobs.data.input_checks import changed, inputs_unchanged

_END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (_END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_START_OF_TEXT = "<|startoftext|>"
_USUAL_STARTS = ("<|begin_of_text|>", "<bos>", "<s>", _START_OF_TEXT, "[BOS]", "[CLS]", _END_OF_TEXT)
_BYTES = 256
_OF_THE_PUBLISHER = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")
_TRAINING_BYTES = 256_000_000
_OTHER_TOKENS = ("bos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_TOKEN_KEYS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_TRAINING_PIECE = 100_000


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    definition: str
    """The same, as the text of a tokenizer.json."""
    size: int
    eod_id: int
    start_id: int | None = None

    @classmethod
    def stored(cls, record: StoredTokenizer) -> "Vocabulary":
        content = (path := Path(record.folder, "tokenizer.json")).read_bytes()
        if tokenizer_digest(content, record.eod_id) != record.digest:
            raise Mistake(f"{path} is damaged. Remove it, and run again.", Cause.SOURCE_CHANGED)
        definition = content.decode()
        return cls(
            Tokenizer.from_str(definition), definition, record.vocab_size, record.eod_id, record.start_id
        )

    @classmethod
    def named(cls, name: str, eod_token: str = "", start_token: str = "") -> "Vocabulary":
        """Load a tokenizer from a file, a folder or the hub."""
        path = Path(name).absolute()
        if path.exists():
            folder, chosen = (path, "") if path.is_dir() else (path.parent, path.name)
            files = choose_files(str(folder), os.listdir(folder), chosen)
        elif is_hub_id(name):
            files = _fetch(name)
        else:
            raise Mistake(f"The tokenizer {name} doesn't exist.")
        tokenizer, eod_token = _load(files, eod_token)
        return _finish(tokenizer, eod_token, _start_token(tokenizer, files, start_token))


def _read_json(path: str) -> Any:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise Mistake(f"{path} is not JSON ({error}).") from error
    if not isinstance(content, dict):
        raise Mistake(f"{path} is not a tokenizer's file: it holds no JSON object.")
    return content


def _byte_level(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_merges(vocab: str, merges: str) -> Tokenizer:
    lines = Path(merges).read_text("utf-8-sig").split("\n")
    pairs: list[Any] = [
        tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")
    ]
    return _byte_level(models.BPE(_read_json(vocab), pairs))


def _load(
    files: list[str], eod_token: str, rule: TiktokenRule | None = None, to_add: Collection[str] = ()
) -> tuple[Tokenizer, str]:
    configs = [file for file in files if os.path.basename(file) in CONFIGS]
    parts = [file for file in files if file not in configs] or configs[:1]
    try:
        if len(parts) == 2:
            tokenizer = _from_merges(*parts)
        elif is_model_file(parts[0]):
            tokenizer = convert_model(parts[0], [_read_json(config) for config in configs], rule)
        else:
            content = Path(parts[0]).read_bytes()
            tokenizer = Tokenizer.from_str(content.decode(json.detect_encoding(content)))
    except (Mistake, OSError):
        raise
    except Exception as error:
        # tokenizers raises nothing more exact.
        raise Mistake(
            f"{parts[0]} can't be loaded ({error}). "
            "Give a tokenizer.json, a .model, or vocab.json and merges.txt."
        ) from error
    if eod_token in to_add:
        return tokenizer, eod_token
    if token := _first_known(
        tokenizer, [eod_token] if eod_token else [*_own(files, "eos_token"), *_USUAL_ENDS]
    ):
        return tokenizer, token
    lacking = f'no token "{eod_token}"' if eod_token else "no usual end-of-document token"
    raise Mistake(f"{parts[0]} has {lacking}. Name one of its tokens in data.eod_token.")


def _own(files: list[str], name: str) -> list[Any]:
    """What its configs call one of the special tokens."""
    given = [_read_json(file).get(name) for file in files if os.path.basename(file) in CONFIGS]
    return [token.get("content") if isinstance(token, dict) else token for token in given]


def _first_known(tokenizer: Tokenizer, tokens: list[str]) -> str:
    return next((token for token in tokens if token and tokenizer.token_to_id(token) is not None), "")


def _published_start(tokenizer: Tokenizer, files: list[str]) -> str:
    """SentencePiece's own file says nothing of it, and its config does."""
    plain, whole = (tokenizer.encode("a", add_special_tokens=each).tokens for each in (False, True))
    if len(whole) > len(plain) and whole[0] != plain[0]:
        return str(whole[0])
    return _first_known(tokenizer, _own(files, "bos_token")) if any(_own(files, "add_bos_token")) else ""


def _start_token(tokenizer: Tokenizer, files: list[str], asked: str) -> str:
    if asked == PUBLISHED_START:
        return _published_start(tokenizer, files)
    token = _first_known(
        tokenizer, [*_own(files, "bos_token"), *_USUAL_STARTS] if asked == "auto" else [asked]
    )
    if asked and not token:
        lacking = "no usual start token" if asked == "auto" else f'no token "{asked}"'
        raise Mistake(f"The tokenizer has {lacking}. Name one of its tokens in data.start_token.")
    return token


def _fetch(name: str, with_template: bool = False) -> list[str]:
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity_error()
    repository, _, revision = name.partition("@")
    found: dict[str, str] = {}
    describing = (*CONFIGS, *[CHAT_TEMPLATE] * with_template)
    for file in ("tokenizer.json", "vocab.json", "merges.txt", *describing):
        if "tokenizer.json" in found and file not in describing:
            continue
        try:
            with suppress(errors.RemoteEntryNotFoundError):
                found[file] = hf_hub_download(repository, file, revision=revision or None)
        except errors.LocalEntryNotFoundError as error:
            # Offline, the cache may hold a tokenizer without the files that only describe it.
            # And a mirror's 404 for a file that a model hasn't comes as this error too.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", 0)
            if file not in CONFIGS and not (file == CHAT_TEMPLATE and status == 404):
                raise TransientError(
                    f"Can't reach the hub for the tokenizer {name}. {NO_NETWORK}", Cause.NETWORK
                ) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status == 429 or status >= 500:
                raise TransientError(
                    f"The hub answered {status} for the tokenizer {name}.", Cause.NETWORK
                ) from error
            raise Mistake(
                f"The tokenizer {name} is no file here, and the hub answered {status} for it. "
                "Check its name; a private or gated one needs HF_TOKEN in `secrets`."
            ) from error
    return [found[os.path.basename(file)] for file in choose_files(name, found)]


def _training_text(request: TokenizerRequest) -> Iterator[list[str]]:
    """The same amount from the start of each file."""
    redactor = Redactor(request.redact, request.redact_files)
    for file in request.inputs:
        left = _TRAINING_BYTES // len(request.inputs)
        with closing(Reader([file], request.readings.get(file.path, request.reading)).batches()) as batches:
            for batch in batches:
                pieces = []
                for text, _ in map(redactor, batch.texts):
                    starts = range(0, min(len(text), left), _TRAINING_PIECE)
                    pieces += [text[at : at + _TRAINING_PIECE].decode(errors="ignore") for at in starts]
                    left -= len(text)
                yield pieces
                if left <= 0:
                    break


def _train(request: TokenizerRequest) -> tuple[Tokenizer, str]:
    os.environ["RAYON_NUM_THREADS"] = str(Placement().cpus)
    eod_token = request.eod_token or _END_OF_TEXT
    start_token = _START_OF_TEXT if request.start_token == "auto" else request.start_token
    tokenizer = _byte_level(models.BPE())
    special_tokens = list(dict.fromkeys([eod_token, start_token or eod_token, *request.special_tokens]))
    if request.chatml and request.vocab_size >= _BYTES + len(special_tokens) + len(CHATML_TOKENS):
        special_tokens = list(dict.fromkeys([*special_tokens, *CHATML_TOKENS]))
    trainer = trainers.BpeTrainer(
        vocab_size=request.vocab_size,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_training_text(request), trainer)
    return tokenizer, eod_token


def _finish(tokenizer: Tokenizer, eod_token: str, start_token: str) -> Vocabulary:
    """Make it give a text the ids that training sees: all of them, the same each time, and no others."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    if tokenizer.num_special_tokens_to_add(False):
        tokenizer.post_processor = None
    ids = tokenizer.get_vocab()
    eod_id = ids[eod_token]
    if eod_token in _USUAL_ENDS and eod_id not in tokenizer.get_added_tokens_decoder():
        tokenizer.add_special_tokens([eod_token])
    start_id = ids[start_token] if start_token else None
    if start_token:
        # For those who prompt the model. The encoders add no special tokens, and put it in themselves.
        special = {"id": "start", "ids": [start_id], "tokens": [start_token]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A $B", [special])
    return Vocabulary(tokenizer, tokenizer.to_str(), max(ids.values()) + 1, eod_id, start_id)


def _check_digests(request: TokenizerRequest) -> None:
    for path, planned in request.digests.items():
        if hashlib.sha256(Path(path).read_bytes()).hexdigest() != planned:
            raise changed(path, "has changed since the job was planned")


def _as_published(files: list[str], tokenizer: Tokenizer) -> dict[str, Any]:
    """What its configs say of the other special tokens and of chats."""
    configs = [_read_json(file) for file in reversed(files) if os.path.basename(file) in CONFIGS]
    given = {key: value for config in configs for key, value in config.items() if value}
    tokens = {name: given[name] for name in _OTHER_TOKENS if name in given}
    kept = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
    kept = {name: token for name, token in kept.items() if tokenizer.token_to_id(token) is not None}
    if any("bos_token" in config for config in configs):
        kept.setdefault("bos_token", None)
    kept |= {key: given[key] for key in _OF_THE_PUBLISHER if key in given}
    template, file = given.get("chat_template"), Path(files[0]).with_name(CHAT_TEMPLATE)
    if file.is_file():
        template = file.read_text("utf-8-sig")
    elif isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), "")
    return kept | ({"chat_template": template} if template else {})


def _add_listed(tokenizer: Tokenizer, files: list[str]) -> None:
    """transformers also adds the tokens that only the config lists."""
    for listed in (
        _read_json(file).get("added_tokens_decoder", {})
        for file in files
        if os.path.basename(file) in CONFIGS
    ):
        for number, keys in sorted(listed.items(), key=lambda pair: int(pair[0])):
            if int(number) == tokenizer.get_vocab_size() and tokenizer.token_to_id(keys["content"]) is None:
                tokenizer.add_tokens([AddedToken(**{key: keys[key] for key in _TOKEN_KEYS if key in keys})])


def _add(tokenizer: Tokenizer, tokens: list[str]) -> list[int]:
    """Make each a special token. Returns the ids of those that are new."""
    whole = {each.content for each in tokenizer.get_added_tokens_decoder().values()}
    lacking = [token for token in dict.fromkeys(tokens) if token not in whole]
    new = [token for token in lacking if tokenizer.token_to_id(token) is None]
    tokenizer.add_special_tokens(lacking)
    ids = tokenizer.get_vocab()
    return [ids[token] for token in new]


def store(request: TokenizerRequest) -> StoredTokenizer:
    """Store a tokenizer as a folder that transformers loads."""
    published: dict[str, Any] = {}
    files: list[str] = []
    if request.vocab_size:
        with inputs_unchanged(request.inputs):
            tokenizer, eod_token = _train(request)
    else:
        _check_digests(request)
        files = request.files or _fetch(request.hub_id, request.as_published)
        tokenizer, eod_token = _load(files, request.eod_token, request.tiktoken_rule, request.special_tokens)
        if request.as_published:
            _add_listed(tokenizer, files)
            published = _as_published(files, tokenizer)
        _check_digests(request)
    wants_chatml = request.chatml and request.as_published and not published.get("chat_template")
    added_ids = _add(tokenizer, [*request.special_tokens, *CHATML_TOKENS * wants_chatml])
    start_token = _start_token(tokenizer, files, request.start_token)
    vocabulary = _finish(tokenizer, eod_token, start_token)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": eod_token,
        "eos_token": eod_token,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **published,
        **({"bos_token": start_token, "add_bos_token": True} if start_token else {}),
    }
    ensure_newest()
    write_atomically(Path(request.folder, "tokenizer.json"), vocabulary.definition.encode())
    write_atomically(Path(request.folder, "tokenizer_config.json"), json.dumps(config, indent=1).encode())
    return StoredTokenizer(
        folder=request.folder,
        digest=tokenizer_digest(vocabulary.definition.encode(), vocabulary.eod_id),
        vocab_size=vocabulary.size,
        eod_id=vocabulary.eod_id,
        start_id=vocabulary.start_id,
        added_ids=added_ids,
        file_sizes=measure(request.folder, TOKENIZER_FILES),
    )


if __name__ == "__main__":
    program.main(TokenizerRequest, store)
