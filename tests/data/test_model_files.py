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


def test_tiktoken_gives_its_own_ids(tmp_path):
    import tiktoken
    from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

    as_byte = {character: byte for byte, character in bytes_to_unicode().items()}
    pieces = list(json.loads(small_tokenizer())["model"]["vocab"])[1:]
    ranks = {bytes(map(as_byte.get, piece)): rank for rank, piece in enumerate(pieces)}
    path = save(
        tmp_path / "tokenizer.model",
        b"".join(b"%s %d\r\n" % (base64.b64encode(p), n) for p, n in ranks.items()),
    )
    original = tiktoken.Encoding(
        "a", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={}
    )
    prefixes = tokenized(tmp_path, Vocabulary.named(str(path), start_token="auto"))
    assert_holds(prefixes, [[len(ranks), *original.encode(text), len(ranks) + 1] for text in TEXTS])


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
