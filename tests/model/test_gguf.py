"""GGUF files, in llama.cpp itself."""

import json
import shutil
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from jobs.contract.limits import _PRE_TOKENIZERS
from jobs.contract.model import ExportJob, ExportSettings
from tests.model.peers import llama_cpp

pytestmark = pytest.mark.slow

TEXTS = [
    "def parse(self, args=None):\n\treturn  [1234567, 0x1F]",
    "  It's they'RE don't\r\n\n  end ",
    "Größe, 犬も歩けば 🙂 e\u0301",
    "one<|endoftext|>two",
]


def export(model, folder, dtype="auto"):
    from jobs.model import gguf_file

    return gguf_file.export(
        ExportJob(output=f"{folder}/gguf", model=model, settings=ExportSettings(gguf_dtype=dtype))
    )


def partial_characters(record):
    """The server fails on an answer that isn't UTF-8, so a random model must be kept from these tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{record.path}/tokenizer.json")
    return [token for token in range(tokenizer.get_vocab_size()) if "\ufffd" in tokenizer.decode([token])]


def generate(ask, prompt, count, banned):
    options = {"temperature": 0, "return_tokens": True, "logit_bias": [[token, False] for token in banned]}
    return ask("/completion", prompt=prompt, n_predict=count, **options)["tokens"]


@pytest.mark.parametrize(
    "architecture",
    [
        "gpt",
        "llama",
        "gpt_improved",
        "llama3",
        "llama_linear",
        "mistral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "olmo3",
    ],
)
def test_llama_cpp_tokenizes_and_generates_alike(converted, tmp_path, architecture):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.model.samples import greedy

    record = converted(architecture)[1]
    model, tokenizer = (kind.from_pretrained(record.path) for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.encode("The parser takes")
    with llama_cpp(export(record, tmp_path).path) as ask:
        for text in TEXTS:
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
        tokens = generate(ask, prompt, 24, partial_characters(record))
    assert tokens == greedy(model, prompt, 24, partial_characters(record))
    assert len(set(tokens)) > 3


@pytest.mark.parametrize(
    ("architecture", "dtype", "types"),
    [("gpt", "float16", {"F16"}), ("llama", "bfloat16", {"BF16"}), ("gpt_improved", "q8_0", {"Q8_0", "F16"})],
)
def test_smaller_types_run_too(converted, tmp_path, architecture, dtype, types):
    import gguf
    import torch

    trained, record = converted(architecture)
    exported = export(record, tmp_path, dtype)
    with llama_cpp(exported.path) as ask:
        (token,) = generate(ask, [40, 300, 77], 1, partial_characters(record))

    assert {t.tensor_type.name for t in gguf.GGUFReader(f"{exported.path}/model.gguf").tensors} == {
        "F32",
        *types,
    }
    logits = trained(torch.tensor([[40, 300, 77]])).logits[0, -1, :500]
    logits[partial_characters(record)] = -torch.inf
    assert logits[token] > logits.max() - 0.1


def with_tokenizer(record, folder, tokenizer):
    copy = shutil.copytree(record.path, folder / "model")
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    return record.model_copy(update={"path": str(copy), "sha256": {}})


def assert_tokenized_alike(record, folder, texts=TEXTS):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{record.path}/tokenizer.json")
    with llama_cpp(export(record, folder).path) as ask:
        for text in texts:
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    ("splits", "has_own_rule", "skips_merges"), [key for key in _PRE_TOKENIZERS if key[0]], ids=lambda _: ""
)
def test_each_familys_way_of_splitting_words_is_kept(converted, tmp_path, splits, has_own_rule, skips_merges):
    record = converted("llama")[1]
    tokenizer = json.loads(Path(record.path, "tokenizer.json").read_bytes())
    split = {"type": "Split", "pattern": {"Regex": splits[0]}, "behavior": "Isolated", "invert": False}
    first = {"type": "Digits", "individual_digits": True} if splits == ("digits",) else split
    steps = [first, tokenizer["pre_tokenizer"] | {"use_regex": has_own_rule}]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    tokenizer["model"]["ignore_merges"] = skips_merges
    assert_tokenized_alike(with_tokenizer(record, tmp_path, tokenizer), tmp_path)


def test_a_sentencepiece_tokenizer_like_mistrals_is_kept(converted, tmp_path):
    import sentencepiece

    from jobs.data.vocabulary import _load
    from tests.model.samples import END, TEXT, VOCABULARY

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        eos_piece=END,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    tokenizer = json.loads(_load([f"{tmp_path}/pieces.model"], END)[0].to_str())
    record = with_tokenizer(converted("mistral")[1], tmp_path, tokenizer)
    assert_tokenized_alike(record, tmp_path, TEXTS[:3])

    first = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False}
    record = with_tokenizer(
        record, tmp_path / "chat", tokenizer | {"normalizer": None, "pre_tokenizer": first}
    )
    Path(record.path, "chat_template.jinja").write_text("{{ eos_token }}{{ messages[0].content }}")
    assert_tokenized_alike(record, tmp_path / "chat", [f"{END}user\nthe parser{END}\n{END}the end"])


def test_a_file_that_reads_back_wrongly_is_discarded(converted, tmp_path, monkeypatch):
    import gguf

    monkeypatch.setattr(gguf, "quantize", lambda data, kind: data[::-1].copy())
    with pytest.raises(Mistake, match="doesn't read back"):
        export(converted("llama")[1], tmp_path)
    assert not list(tmp_path.iterdir())
