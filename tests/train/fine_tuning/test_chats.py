import json
import random
from functools import partial
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from jobs.data.chat_shards import pack
from tests.train.fine_tuning.samples import load, logits_apart, publish, steps_of, tune

pytestmark = pytest.mark.slow
ANSWERS = {f"{a}{b}?": f"{b}{a}{b}".upper() for a in "abcdef" for b in "wxyz"}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(texts)]


def chats(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"source": str(path), "format": "chat"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("base"), "llama")


def loss_alone(model, tokenizer, messages):
    """transformers' own, with the prompts masked. Returns its sum, and over how many tokens."""
    import torch

    def ids(count, **options):
        return tokenizer.apply_chat_template(messages[:count], return_dict=False, **options)

    labels = [-100] * len(whole := ids(None))
    for turn in range(1, len(messages), 2):
        answer = slice(len(ids(turn, add_generation_prompt=True)), len(ids(turn + 1)))
        labels[answer] = whole[answer]
    count = sum(label >= 0 for label in labels)
    return model(torch.tensor([whole]), labels=torch.tensor([labels])).loss.item() * count, count


def test_the_loss_of_packed_chats_is_transformers_own_of_each_alone(study, base, tmp_path):
    from transformers import AutoTokenizer

    def mean(conversations):
        sums, counts = zip(
            *(loss_alone(load(base), AutoTokenizer.from_pretrained(base), each) for each in conversations),
            strict=True,
        )
        return sum(sums) / sum(counts)

    conversations = [
        chat("Hi", "Hello!", "Und? ü", "Gut."),
        chat("2+2", "4"),
        chat("a", "b c d e f"),
        chat("x", "y"),
    ]
    records = [*({"messages": each} for each in conversations[:3]), {"prompt": "x", "completion": "y"}]
    still = {"optimizer": {"lr": 1e-12}, "model": {"context": 128}, "micro_batch_size": 1, "nodes": 2}
    data = chats(tmp_path / "chats.jsonl", records)
    study.use({"kind": "mock", "local_disk": str(tmp_path / "nvme")})
    stages = tune(study, base, data, "download,tokenize,train", split=[1, 0, 0], **still)
    assert (stages["tokenize"].outputs["documents"], stages["train"].outputs["steps"]) == (4, 1)
    assert stages["train"].outputs["first_loss"] == pytest.approx(mean(conversations), rel=1e-5)

    data = chats(tmp_path / "same.jsonl", records[:1] * 20)
    stages = tune(
        study,
        base,
        data,
        "download,tokenize,train,convert,evaluate",
        "same",
        split=[2, 4, 4],
        **still | {"nodes": 1},
    )
    measured = stages["train"].outputs["validation_loss"], stages["evaluate"].outputs["loss"]
    assert measured == pytest.approx([mean(conversations[:1])] * 2, rel=1e-5)


@pytest.mark.parametrize("lora", [pytest.param({}, marks=pytest.mark.thorough), {"rank": 16}])
def test_a_small_model_learns_its_answers(study, base, tmp_path, lora, command):
    import peft
    from transformers import AutoTokenizer

    data = chats(tmp_path / "chats.jsonl", ({"messages": chat(*pair)} for pair in ANSWERS.items()))
    optimizer = {"lr": 4e-3, "schedule": "linear", "weight_decay": 0}
    sizes = {"epochs": 150, "split": [1, 0, 0], "global_batch_size": 12, "micro_batch_size": 12}
    sizes |= {"model": {"context": 64}, "checkpoint_every": 50}
    run = partial(tune, study, base, data, lora=lora, optimizer=optimizer, **sizes)
    stages = run()
    outputs = stages["convert"].outputs
    assert stages["train"].outputs["steps"] == 150
    model, tokenizer = load(outputs["model_dir"]), AutoTokenizer.from_pretrained(outputs["model_dir"])
    asked = tokenizer.apply_chat_template(
        [chat(each) for each in ANSWERS], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**asked, max_new_tokens=8, do_sample=False)[:, asked.input_ids.shape[1] :]
    assert tokenizer.batch_decode(written, skip_special_tokens=True) == list(ANSWERS.values())
    if not lora:
        assert command("generate", "gpt", "--prompt=by?", "--temperature=0", "--json")["text"] == "YBY"
        return
    assert logits_apart(model, peft.PeftModel.from_pretrained(load(base), outputs["adapter_dir"])) < 1e-3
    changed = (model.lm_head.weight != load(base).lm_head.weight).any(dim=1).nonzero().flatten()
    assert tokenizer.convert_ids_to_tokens(changed) == ["<|im_start|>", "<|im_end|>"]
    study.workdir.joinpath("gpt/checkpoints/step-00000150").rename(tmp_path / "unbroken")
    again = run()
    assert (
        steps_of(study)[150]["step"],
        logits_apart(model, load(again["convert"].outputs["model_dir"])),
    ) == (101, 0)


def test_parquet_a_given_template_long_chats_and_bad_records(study, base, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [chat("a", "b"), chat("a", "b" * 99), chat("a" * 99, "b"), chat("no answer")]
    pq.write_table(pa.Table.from_pylist([{"messages": each} for each in rows]), tmp_path / "chats.parquet")
    Path(template := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.content }}\r\n{% endfor %}", "utf-8-sig"
    )
    data = {"source": str(tmp_path / "chats.parquet"), "format": "chat", "chat_template": str(template)}
    short = {"model": {"context": 64}}
    with pytest.raises(Mistake, match=r"chats.parquet, row 4: no message of the assistant's"):
        tune(study, base, data, "download,tokenize")
    outputs = tune(study, base, data | {"max_bad_records": 1}, "download,tokenize", **short)[
        "tokenize"
    ].outputs
    counts = ("documents", "tokens", "truncated_chats", "unanswered_chats", "bad_records")
    assert [outputs[name] for name in counts] == [2, 5 + 65, 1, 1, 1]


def test_packing_takes_each_chat_once_and_wastes_little():
    lengths = random.Random(0).choices(range(1, 600), k=2000)
    rows = pack(lengths, 1024)
    assert sorted(number for row in rows for number in row) == list(range(2000))
    assert max(sum(lengths[number] for number in row) for row in rows) <= 1024
    assert sum(lengths) / 1024 / len(rows) > 0.99
