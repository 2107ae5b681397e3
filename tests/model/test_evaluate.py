import json
import math

import pytest

from jobs.contract.errors import Mistake
from jobs.contract.model import HarnessJob, HarnessSettings, HeldOutJob, HeldOutSettings

pytestmark = pytest.mark.slow

TASK = """\
task: keywords
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}, cache_dir: .cache}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def transformers_loss(model, windows):
    import torch

    with torch.no_grad():
        losses = [model(ids := torch.tensor([window]), labels=ids).loss.item() for window in windows]
    return sum(loss * (len(window) - 1) for loss, window in zip(losses, windows, strict=True))


def test_gpt2s_perplexity_agrees_with_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from jobs.contract.data import GPT2
    from jobs.model.held_out import evaluate

    try:
        model, tokenizer = AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    except OSError as error:
        pytest.skip(f"{GPT2} can't be reached: {error}")
    text = json.__doc__[:420] + " Größe: 犬"
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    ids = tokenizer(text).input_ids
    nats = transformers_loss(model, [ids[start : start + 49] for start in range(0, len(ids) - 1, 48)])

    found = evaluate(
        HeldOutJob(model=GPT2, settings=HeldOutSettings(text=str(tmp_path / "text")), context=48)
    )

    assert found.tokens == len(ids) - 1 > 96
    assert found.results["perplexity"] == pytest.approx(math.exp(nats / found.tokens), rel=1e-4)
    size = len(text.encode()) - len(tokenizer.decode(ids[0]))
    assert found.results["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-4)


@pytest.mark.parametrize(("split", "part"), [([96, 2, 2], "test"), ([98, 2, 0], "validation")])
def test_the_loss_is_that_of_the_held_out_tokens(converted, corpus, split, part):
    from transformers import AutoModelForCausalLM

    from jobs.data.indexed import read_tokens
    from jobs.model.held_out import evaluate

    path = converted("llama")[1].path
    ends = [tokens[round(len(tokens) * 0.98) :].tolist() for tokens in map(read_tokens, corpus.prefixes)]
    windows = [end[start : start + 65] for end in ends for start in range(0, len(end) - 1, 64)]
    nats = transformers_loss(AutoModelForCausalLM.from_pretrained(path), windows)

    found, again = (
        evaluate(HeldOutJob(model=path, corpus=corpus, split=split, batch_size=n)) for n in (5, 1)
    )

    assert found.source == f"the {part} split"
    assert found.tokens == sum(len(end) - 1 for end in ends)
    assert found.results["loss"] == pytest.approx(nats / found.tokens, rel=1e-5)
    assert again.results == pytest.approx(found.results)
    assert found.sample == again.sample
    assert found.sample.startswith("The")
    assert found.sample.isprintable()


def test_with_nothing_held_out_there_is_only_the_sample(converted, corpus):
    from jobs.model.held_out import evaluate

    found = evaluate(HeldOutJob(model=converted("gpt")[1].path, corpus=corpus, split=[1, 0, 0]))

    assert found.results == {}
    assert len(found.sample) > 20


def test_a_limit_spreads_the_windows_over_all_shards():
    import numpy as np

    from jobs.model.held_out import choose_windows

    windows = choose_windows([np.arange(1001), np.arange(5000, 6001)], context=10, max_tokens=40)

    assert [(window[0], len(window)) for window in windows] == [(0, 11), (500, 11), (5000, 11), (5500, 11)]


def test_bytes_are_counted_for_a_sentencepiece_style_tokenizer():
    import numpy as np
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    from jobs.data.text_size import TextSize

    backend = Tokenizer(models.BPE({"</s>": 0, "▁für": 1, "<0xF0>": 2}, []))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")

    assert (
        TextSize(tokenizer.backend_tokenizer.to_str()).of([np.array([1, 2]), np.array([0, 1])])
        == 5 + 1 + 0 + 5
    )


@pytest.mark.parametrize(("content", "message"), [(b"\xff\xfe\x00", "UTF-8"), (b"", "too little text")])
def test_a_bad_text_is_named(converted, tmp_path, content, message):
    from jobs.model.held_out import evaluate

    (tmp_path / "text").write_bytes(content)
    with pytest.raises(Mistake, match=message):
        evaluate(
            HeldOutJob(model=converted("gpt")[1].path, settings=HeldOutSettings(text=str(tmp_path / "text")))
        )


def test_the_harness_runs_a_local_task(converted, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from jobs.model.harness import evaluate

    monkeypatch.chdir(tmp_path)
    path = converted("llama")[1].path
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    choices, lines = ["self", "return", "action"], []
    for number, question in enumerate(["if", "for each", "def parse", "not in"]):
        likeliest = min(
            choices, key=lambda c: transformers_loss(model, [tokenizer.encode(f"{question} {c}")])
        )
        answer = (choices.index(likeliest) + (number == 0)) % 3
        lines.append(json.dumps({"question": question, "choices": choices, "answer": answer}))
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    (tmp_path / "keywords.yaml").write_text(TASK)
    settings = HarnessSettings(tasks=["keywords"], task_dir=str(tmp_path))

    found = evaluate(HarnessJob(model=path, output=str(tmp_path / "report.json"), settings=settings))

    assert found.results == {"keywords/acc": 0.75}
    assert found.standard_errors == {"keywords/acc": pytest.approx(0.25)}
    assert json.loads((tmp_path / "report.json").read_text())["results"]["keywords"]["acc,none"] == 0.75


@pytest.mark.thorough
def test_the_harness_has_the_launchers_tasks_and_suggests_a_name():
    from jobs.model.harness import evaluate

    settings = HarnessSettings(tasks="launcher,helaswag")
    with pytest.raises(Mistake, match=r'no task "helaswag". Did you mean "hellaswag"'):
        evaluate(HarnessJob(model="unused", output="unused", settings=settings))
