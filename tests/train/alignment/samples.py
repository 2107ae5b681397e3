"""A tiny model that answers yes or no at random, and what it is aligned on."""

import json
import random

from flows.pipeline import run_pipeline
from tasks.settings import RunSettings
from tests.train.fine_tuning.samples import publish

WORDS = ["node", "job", "step", "disk", "rank", "loss", "seed", "log"]
REWARDS = """
def vowels(completions, **more):
    return [float(text[:1] in tuple("aeiou")) for text in completions]


def starts_right(completions, letter, **more):
    return [float(each[0]["content"][:1] == own) for each, own in zip(completions, letter)]


def broken(completions, **more):
    return [1 / 0 for _ in completions]


def flat(completions, **more):
    return [1.0] * len(completions)


def by_prompt(prompts):
    return list(map(len, prompts))
"""


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(path)


def questions(count):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=3)) for _ in range(count)]


def pairs(count=400):
    chance = random.Random(1)
    return [{"prompt": each, "chosen": "a", "rejected": chance.choice("xyz")} for each in questions(count)]


def undecided_model(folder):
    """After a few steps of tuning, each of a, x, y and z is as likely an answer, and then it stops."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(publish(folder, "qwen3", head_dim=16))
    tokenizer, optimizer = AutoTokenizer.from_pretrained(folder), torch.optim.AdamW(model.parameters(), 3e-3)
    tokenizer.pad_token = "<|im_start|>"
    for question in questions(80):
        chats = [[{"role": "user", "content": question}, {"role": "assistant", "content": c}] for c in "axyz"]
        ids = tokenizer.apply_chat_template(chats, return_tensors="pt", return_dict=True).input_ids
        model(
            ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 3, -100)
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return str(folder)


def settings(base, source, name="gpt", stages="download,tokenize,train,convert", data=None, **train):
    usual = {"engine": "trl", "init_from": base, "model": {"context": 64}, "global_batch_size": 8}
    if "engine" not in train:
        # TRL would pad each row to 128 tokens.
        train["overrides"] = {"pad_to_multiple_of": None} | train.get("overrides", {})
    return RunSettings(name=name, stages=stages, data={"source": source} | (data or {}), train=usual | train)


def align(study, *given, **keys):
    return run_pipeline(settings(*given, **keys), study.cluster)
