"""GGUF files, in llama.cpp itself."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from jobs.contract.errors import Mistake
from jobs.contract.model import ExportJob, ExportSettings
from tests.conftest import free_port, unavailable, wait_for

pytestmark = pytest.mark.slow

SERVER = Path(__file__).parents[2] / ".tools/llama-cpp/bin/llama-server"
TEXTS = [
    "def parse(self, args=None):\n\treturn  [1234567, 0x1F]",
    "  It's they'RE don't\r\n\n  end ",
    "Größe, 犬も歩けば 🙂 e\u0301",
    "one<|endoftext|>two",
]


@contextmanager
def llama_cpp(exported):
    if not SERVER.exists():
        unavailable("llama.cpp is missing: run .ci/install-llama-cpp")
    port, log = free_port(), Path(exported.path).with_name("server.log")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--threads", "1", "--parallel", "1", "--no-warmup"]
    argv = [
        SERVER,
        "--model",
        f"{exported.path}/model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        *exact,
    ]
    with log.open("w") as output:
        server = subprocess.Popen(argv, stdout=output, stderr=output)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def ready():
        assert server.poll() is None, log.read_text(errors="replace")[-3000:]
        try:
            return client.get("/health").is_success
        except httpx.TransportError:
            return False

    try:
        wait_for(ready, what="llama-server")
        yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
    finally:
        server.kill()
        server.wait()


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


@pytest.mark.parametrize("architecture", ["gpt", "llama", "gpt_improved"])
def test_llama_cpp_tokenizes_and_generates_alike(converted, tmp_path, architecture):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.model.samples import greedy

    record = converted(architecture)[1]
    model, tokenizer = (kind.from_pretrained(record.path) for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.encode("The parser takes")
    with llama_cpp(export(record, tmp_path)) as ask:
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
    with llama_cpp(exported) as ask:
        (token,) = generate(ask, [40, 300, 77], 1, partial_characters(record))

    assert {t.tensor_type.name for t in gguf.GGUFReader(f"{exported.path}/model.gguf").tensors} == {
        "F32",
        *types,
    }
    logits = trained(torch.tensor([[40, 300, 77]])).logits[0, -1, :500]
    logits[partial_characters(record)] = -torch.inf
    assert logits[token] > logits.max() - 0.1


def test_llama_3s_way_of_splitting_words_is_kept(converted, tmp_path):
    import shutil

    from tokenizers import Regex, Tokenizer, pre_tokenizers

    from jobs.contract.limits import _LLAMA3_WORDS

    record = converted("llama")[1]
    copy = shutil.copytree(record.path, tmp_path / "model")
    tokenizer = Tokenizer.from_file(f"{copy}/tokenizer.json")
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated"), bytes_only]
    )
    description = json.loads(tokenizer.to_str())
    description["model"]["ignore_merges"] = True
    (copy / "tokenizer.json").write_text(json.dumps(description))
    tokenizer = Tokenizer.from_file(f"{copy}/tokenizer.json")

    with llama_cpp(export(record.model_copy(update={"path": str(copy)}), tmp_path)) as ask:
        for text in TEXTS:
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text).ids


def test_a_file_that_reads_back_wrongly_is_discarded(converted, tmp_path, monkeypatch):
    import gguf

    monkeypatch.setattr(gguf, "quantize", lambda data, kind: data[::-1].copy())
    with pytest.raises(Mistake, match="doesn't read back"):
        export(converted("llama")[1], tmp_path)
    assert not list(tmp_path.iterdir())
