"""SentencePiece's and tiktoken's own libraries are the reference."""

import base64
import json
from pathlib import Path

import pytest

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.shards import Input, ShardRequest, TokenizerRequest
from jobs.data.pipeline import tokenize_shard
from jobs.data.vocabulary import Vocabulary, store
from tasks.data.stages import tokenize
from tasks.data.tokenizer import find_tokenizer
from tests.data.support import TEXTS, assert_holds, jsonl, right_ids, save, small_tokenizer

pytestmark = pytest.mark.slow


def tokenized(folder, vocabulary):
    path = save(folder / "a.jsonl", jsonl())
    shard = ShardRequest(inputs=[Input(path=str(path), label="a")], prefix=str(folder / "p"))
    return [tokenize_shard(shard, vocabulary, ReadingSettings(), 1).prefix]


LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize("options", [LLAMA, {"model_type": "bpe"}, {"model_type": "unigram"}], ids=str)
def test_sentencepiece_gives_its_own_ids_between_its_start_and_end(tmp_path, options):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        input=__file__,
        model_prefix=tmp_path / "tokenizer",
        vocab_size=420,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    original = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    prefixes = tokenized(tmp_path, Vocabulary.named(str(tmp_path), start_token="auto"))
    assert_holds(prefixes, original.encode(TEXTS, add_bos=True, add_eos=True))


QWENS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
NUMBERS = "In 1234567 cases of 1234, it was 12."


def save_ranks(folder):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    as_byte = {character: byte for byte, character in bytes_to_unicode().items()}
    pieces = dict.fromkeys([*list(json.loads(small_tokenizer())["model"]["vocab"])[1:], "12", "123"])
    ranks = {bytes(map(as_byte.get, piece)): rank for rank, piece in enumerate(pieces)}
    lines = (b"%s %d\r\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items())
    return save(folder / "tokenizer.model", b"".join(lines)), ranks


def test_tiktoken_gives_its_own_ids(tmp_path):
    import tiktoken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    path, ranks = save_ranks(tmp_path)
    specials = enumerate(["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>"], len(ranks))
    config = {"added_tokens_decoder": {number: {"content": token} for number, token in specials}}
    save(tmp_path / "tokenizer_config.json", json.dumps(config).encode())
    original = tiktoken.Encoding(
        "a", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={}
    )
    prefixes = tokenized(tmp_path, Vocabulary.named(str(path), start_token="auto"))
    assert_holds(prefixes, [[len(ranks), *original.encode(text), len(ranks) + 1] for text in TEXTS])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenization_qwen.py", f"raise SystemExit\nPAT_STR = {QWENS!r}"),
        ("tokenization_kimi.py", f"class Kimi:\n    pat_str = '|'.join({QWENS.split('|')!r})"),
        ("tokenizer_config.json", json.dumps({"pat_str": QWENS})),
        ("tokenizer.json", json.dumps({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": QWENS}}})),
    ],
)
def test_another_familys_rule_is_taken_from_the_files_beside_it(tmp_path, mock_run, name, content):
    import tiktoken

    path, ranks = save_ranks(tmp_path / "tokenizer")
    with pytest.raises(Mistake, match="doesn't say how to split text"):
        tokenize.admit(mock_run(data={"tokenizer": str(path)}))
    save(path.with_name(name), content.encode())
    source = find_tokenizer(mock_run(data={"tokenizer": str(path)}))
    request = TokenizerRequest(
        folder=str(tmp_path / "t"), files=source.files, tiktoken_rule=source.tiktoken_rule
    )
    ids = Vocabulary.stored(store(request)).tokenizer.encode(NUMBERS).ids
    assert ids == tiktoken.Encoding("a", pat_str=QWENS, mergeable_ranks=ranks, special_tokens={}).encode(
        NUMBERS
    )
    assert ranks[b"123"] not in ids


def test_a_model_file_of_another_kind_is_refused(tmp_path):
    with pytest.raises(Mistake, match="can't be loaded"):
        Vocabulary.named(str(save(tmp_path / "a.model", b"weights")))


def test_the_stored_tokenizer_puts_the_start_token_before_a_prompt_as_training_did(tmp_path):
    from transformers import AutoTokenizer

    inputs = [Input(path=str(save(tmp_path / "in.jsonl", jsonl())), label="in")]
    stored = store(
        TokenizerRequest(folder=str(tmp_path / "t"), vocab_size=300, start_token="auto", inputs=inputs)
    )
    rows = [
        [stored.start_id, *row] for row in right_ids(Path(stored.folder, "tokenizer.json").read_text(), TEXTS)
    ]
    assert stored.start_id != stored.eod_id
    assert_holds(tokenized(tmp_path, Vocabulary.stored(stored)), rows)
    assert AutoTokenizer.from_pretrained(stored.folder)(TEXTS[0]).input_ids == rows[0][:-1]
    with pytest.raises(Mistake, match='no token "<go>"'):
        Vocabulary.named(stored.folder, start_token="<go>")
