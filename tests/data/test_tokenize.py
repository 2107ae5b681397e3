import json
import random
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from jobs.contract.data import ReadingSettings
from jobs.contract.errors import Mistake
from jobs.contract.shards import Input, ShardRequest, TokenizerRequest
from jobs.data import documents, encoders, pipeline
from jobs.data.indexed import read_index, write_indexed
from jobs.data.vocabulary import Vocabulary, store
from tests.data import support
from tests.data.support import EOD, TEXTS, assert_holds, gpt2_file, jsonl, right_ids, save, shard


@pytest.fixture
def tokenized(tmp_path, tokenizer_dir, monkeypatch):
    """Tokenizes JSONL in this process, into `tmp_path/out`."""
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")

    def tokenize(content, tokenizer=tokenizer_dir, **reading):
        inputs = [Input(path=str(save(tmp_path / "in.jsonl", content)), label="in.jsonl")]
        request = ShardRequest(inputs=inputs, prefix=str(tmp_path / "out"))
        return pipeline.tokenize_shard(
            request, Vocabulary.named(str(tokenizer)), ReadingSettings(**reading), 2
        )

    return tokenize


def random_texts(count):
    chance = random.Random(0)
    words = [*"ab 1'\n\t\r.,é日\u0301\u00a0\u2028\0", "'s", "'LL", "the", "  ", "2024", "🙂", EOD]
    return ["".join(chance.choices(words, k=chance.randint(1, 60))) for _ in range(count)]


@pytest.mark.parametrize("match", [False, True])
def test_ids_are_those_of_tokenizers_in_order(tokenized, monkeypatch, match):
    monkeypatch.setattr(documents, "BATCH_BYTES", 3000)
    # So that the cache of words is also emptied many times on the way.
    monkeypatch.setattr(pipeline, "_CACHE_BYTES_PER_CORE", -(10**9))
    texts = random_texts(1000)
    record = tokenized(jsonl(texts[:300], "A") + jsonl(texts[300:], "B"), match_special_tokens=match)
    rows = right_ids(support.small_tokenizer(), texts, match_special_tokens=match)
    assert_holds([record.prefix], rows)
    assert record.encoder == "gigatoken"
    assert (sum(row.count(0) for row in rows) > 1000) == match
    size = len("".join(texts[:300]).encode())
    assert record.subsets["A"].model_dump() == {
        "documents": 300,
        "tokens": sum(map(len, rows[:300])),
        "bytes": size,
    }
    assert record.counts.tokens == sum(map(len, rows))


def test_long_documents_get_their_end_tokens_too(tokenized):
    texts = ["a", *(text * 2000 for text in random_texts(5)), "b"]
    assert_holds([tokenized(jsonl(texts)).prefix], right_ids(support.small_tokenizer(), texts))


def test_characters_that_gigatoken_gets_wrong_go_to_tokenizers(tokenized):
    import gigatoken

    path = gpt2_file()
    new = ["\ua7ce's", "\u088f's", "a \U000323b0's"]
    texts = [*random_texts(300), *new, "é" * 9, "last"]
    rows = right_ids(path.read_text(), texts)
    assert gigatoken.Tokenizer(path).encode(new[0]).tolist() != rows[300][:-1]
    record = tokenized(jsonl(texts), path)
    assert_holds([record.prefix], rows)
    assert (record.encoder, record.rerouted) == ("gigatoken", 3)


def test_new_characters_are_found_at_every_length_of_utf8():
    points = [*range(0x80, 0x900), *range(0x900, 0x110000, 97)]
    characters = [chr(point) for point in points if not 0xD800 <= point < 0xE000]
    found = encoders.Newcomers(normalized=False).find([f"a{each}".encode() for each in characters])
    assert [characters[n] for n in found] == [
        each for each in characters if unicodedata.category(each) == "Cn"
    ]


def test_a_late_disagreement_redoes_the_shard_with_tokenizers(tokenized, monkeypatch, capsys):
    honest = encoders.FastEncoder._encode

    def wrong_on_marked_text(self, texts):
        encoded = honest(self, texts)
        return encoders.Encoded(encoded.ids + any(b"marked" in text for text in texts), encoded.lengths)

    monkeypatch.setattr(encoders.FastEncoder, "_encode", wrong_on_marked_text)
    monkeypatch.setattr(documents, "BATCH_BYTES", 100)
    texts = ["plain text"] * 100 + ["marked text"] * 1000
    record = tokenized(jsonl(texts))
    assert_holds([record.prefix], right_ids(support.small_tokenizer(), texts))
    assert (record.encoder, record.counts.documents) == ("tokenizers", 1100)
    assert "differ from those of tokenizers" in capsys.readouterr().err


def test_any_tokenizer_works_and_never_truncates_or_adds_tokens(tmp_path, tokenized, capsys):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]", "[CLS]", "[SEP]"], show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    rows = right_ids(tokenizer.to_str(), TEXTS, eod="[SEP]")
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    record = tokenized(jsonl(), save(tmp_path / "bert.json", tokenizer.to_str().encode()))
    assert_holds([record.prefix], rows)
    assert "gigatoken can't load this tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize("prepend", [False, True])
def test_long_documents_are_cut_only_where_no_id_changes(monkeypatch, prepend):
    tokenizer = Tokenizer.from_str(support.small_tokenizer())
    if prepend:
        tokenizer.normalizer = normalizers.Prepend("_")
    monkeypatch.setattr(encoders, "_PIECE", 500)
    text = " ".join(random_texts(300))
    (row,) = encoders.ReferenceEncoder(tokenizer, False).rows([text.encode()])
    assert row.tolist() == right_ids(tokenizer.to_str(), [text])[0][:-1]


@pytest.mark.slow
def test_gpt2_is_the_same_from_the_hub_and_from_vocabulary_and_merges(tmp_path):
    save(tmp_path / "gpt2-vocab.json", b"\xef\xbb\xbf" + gpt2_file("vocab.json").read_bytes())
    save(tmp_path / "gpt2-merges.txt", gpt2_file("merges.txt").read_bytes().replace(b"\n", b"\r\n"))
    rows = right_ids(gpt2_file().read_text(), TEXTS)
    for name in ("openai-community/gpt2", str(tmp_path / "gpt2-vocab.json")):
        vocabulary = Vocabulary.named(name)
        assert (vocabulary.size, vocabulary.eod_id) == (50257, 50256)
        assert right_ids(vocabulary.definition, TEXTS) == rows


def test_the_end_of_document_token_comes_from_the_config_or_the_user(tokenizer_dir):
    ids = Tokenizer.from_str(support.small_tokenizer()).get_vocab()
    save(tokenizer_dir / "tokenizer_config.json", json.dumps({"eos_token": {"content": "~"}}).encode())
    assert Vocabulary.named(str(tokenizer_dir)).eod_id == ids["~"]
    assert Vocabulary.named(str(tokenizer_dir), "^").eod_id == ids["^"]
    with pytest.raises(Mistake, match='no token "<end>"'):
        Vocabulary.named(str(tokenizer_dir), "<end>")
    with pytest.raises(Mistake, match="can't be loaded"):
        Vocabulary.named(str(save(tokenizer_dir / "other.json", b"{}")))


def test_a_file_with_no_documents_gives_no_output(tmp_path, tokenized):
    with pytest.raises(Mistake, match="holds no documents"):
        tokenized(jsonl([""]))
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.slow
def test_the_command_joins_its_inputs_and_explains_mistakes(tmp_path, tokenizer_dir):
    def command(*inputs):
        argv = [sys.executable, "-m", "jobs.corpus.tokenize", *inputs, "--tokenizer", tokenizer_dir]
        return subprocess.run(
            [*argv, "--output-prefix", "new/p"], cwd=tmp_path, capture_output=True, text=True
        )

    save(tmp_path / "a.zst", shard())
    save(tmp_path / "b.jsonl", jsonl(["more"]))
    save(tmp_path / "bad.jsonl", jsonl() + b"{")
    done = command("a.zst", "b.jsonl")
    assert (done.returncode, done.stderr, json.loads(done.stdout)["counts"]["documents"]) == (0, "", 5)
    failed = command("bad.jsonl")
    assert failed.returncode == 1
    assert failed.stderr.startswith("bad.jsonl, line 5: ")
    assert_holds([tmp_path / "new/p"], right_ids(support.small_tokenizer(), [*TEXTS, "more"]))
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["p.bin", "p.idx"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_files_are_byte_for_byte_those_of_megatrons_builder(tmp_path, tokenized, monkeypatch):
    from megatron.core.datasets.indexed_dataset import DType, IndexedDataset, IndexedDatasetBuilder

    def assert_same(ours, rows, vocab_size):
        builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), DType.optimal_dtype(vocab_size))
        for row in rows:
            builder.add_document(row, [len(row)])
        builder.finalize(str(tmp_path / "theirs.idx"))
        for ending in ("bin", "idx"):
            assert (tmp_path / f"{ours}.{ending}").read_bytes() == (
                tmp_path / f"theirs.{ending}"
            ).read_bytes()
        assert read_index(str(tmp_path / "theirs")).documents == len(rows)

    monkeypatch.setattr("jobs.data.indexed._ENTRIES_AT_ONCE", 64)
    texts = random_texts(500)
    rows = right_ids(support.small_tokenizer(), texts)
    dataset = IndexedDataset(tokenized(jsonl(texts)).prefix)
    assert dataset[499].tolist() == rows[499]
    assert_same("out", rows, 600)
    for size in (65499, 65500, 200_000):
        with write_indexed(str(tmp_path / "wide"), size) as writer:
            writer.add(np.array([1, size - 1, 0, 5, 0]), np.array([3, 2]))
        assert_same("wide", [[1, size - 1, 0], [5, 0]], size)


@pytest.mark.slow
def test_a_trained_tokenizer_is_repeatable_and_loads_with_transformers(tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    inputs = [Input(path=str(save(tmp_path / "a.jsonl", jsonl(random_texts(200)))), label="a")]
    first, second = (
        store(TokenizerRequest(folder=str(tmp_path / n), vocab_size=300, inputs=inputs)) for n in "ab"
    )
    assert (first.digest, first.vocab_size) == (second.digest, 300)
    loaded = AutoTokenizer.from_pretrained(first.folder)
    assert (len(loaded), loaded.eos_token_id) == (300, first.eod_id)
    ids = loaded(TEXTS[1])["input_ids"]
    assert [*ids, first.eod_id] == right_ids(Vocabulary.stored(first).definition, TEXTS[1:2])[0]
    assert loaded.decode(ids) == TEXTS[1]
