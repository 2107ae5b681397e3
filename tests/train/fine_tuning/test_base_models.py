"""All that a base model has reaches the tuned one, and what it lacks is added."""

import json
from pathlib import Path

import pytest

from tasks.recipes.rules import fitted_to_small_set
from tests.model.peers import assert_read_alike, in_transformers_4, llama_cpp
from tests.train.fine_tuning.samples import load, logits_apart, publish, steps_of, tune
from tests.train.fine_tuning.test_chats import chat, chats

TURNS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
QUICK = {"max_steps": 40, "global_batch_size": 4, "model": {"context": 64}, "optimizer": {"lr": 0.01}}


def like_gemma(folder, **sizes):
    """It adds a start token, and its turns end with a token that is not its tokenizer's end token."""
    from tokenizers import processors
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(publish(folder, "llama", **sizes))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "</turn>"]})
    start = [("<|im_start|>", 256)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, start)
    tokenizer.chat_template = TURNS
    tokenizer.save_pretrained(folder)
    sampling = {"eos_token_id": [257, 259], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    return str(folder)


def one_answer(tmp_path):
    return chats(tmp_path / "chats.jsonl", ({"messages": chat(f"q{n}", "Kettle.")} for n in range(90)))


def answer_of(model, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(chat("q7"), add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**asked, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(written[0, asked.input_ids.shape[1] :])


@pytest.mark.slow
def test_stop_tokens_and_sampling_reach_the_folder_and_the_gguf(study, tmp_path, command):
    from tests.model.read_elsewhere import reading

    base = like_gemma(tmp_path / "base", rope_theta=5e5)
    folder = tune(study, base, one_answer(tmp_path), **QUICK)["convert"].outputs["model_dir"]
    model = load(folder)
    settings = model.generation_config
    assert (settings.eos_token_id, settings.temperature, settings.top_p) == ([257, 259], 0.6, 0.9)
    assert answer_of(model, folder) == "Kettle.</turn>"
    assert reading(folder)["ids"] == reading(base)["ids"]
    assert_read_alike(*in_transformers_4(folder), reading(folder))

    exported = command("export", "gpt", "--set=export.formats=gguf", "--json")["stages"]["export"]
    with llama_cpp(exported["outputs"]["gguf"]) as ask:
        reply = ask("/v1/chat/completions", messages=chat("q7"), temperature=0, max_tokens=20)
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Kettle.", "stop")
    assert reply["usage"]["prompt_tokens"] == len("^<user\nq7><assistant\n")


@pytest.mark.slow
@pytest.mark.parametrize(("data", "starts"), [({}, True), ({"start_token": ""}, False)])
def test_text_gets_the_bases_start_token_unless_that_is_turned_off(study, tmp_path, data, starts):
    import numpy as np

    outputs = tune(study, like_gemma(tmp_path / "base"), data, "download,tokenize")["tokenize"].outputs
    tokens = np.fromfile(f"{outputs['prefixes'][0]}.bin", np.uint16)
    assert (tokens == 256).sum() == starts * outputs["documents"]


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_learns_tokens_that_are_added_to_a_base_with_no_room_for_them(study, tmp_path, is_tied):
    import peft

    base = publish(tmp_path / "base", "llama", vocab_size=258, tie_word_embeddings=is_tied)
    data = one_answer(tmp_path) | {"chat_template": TURNS, "special_tokens": ["<turn>", "</turn>"]}
    outputs = tune(study, base, data, lora={"rank": 16}, **QUICK)["convert"].outputs
    merged, plain = load(outputs["model_dir"]), load(base)
    assert (merged.config.vocab_size, answer_of(merged, outputs["model_dir"])) == (260, "Kettle.</turn>")
    assert merged.lm_head.weight[:256].equal(plain.lm_head.weight[:256])
    plain.resize_token_embeddings(260)
    adapted = peft.PeftModel.from_pretrained(plain, outputs["adapter_dir"])
    adapted.generation_config.eos_token_id = 259
    assert logits_apart(merged, adapted) < 1e-3
    assert answer_of(adapted, outputs["model_dir"]) == "Kettle.</turn>"


@pytest.mark.slow
def test_a_thousand_short_chats_get_many_steps_and_the_whole_rate(study, tmp_path):
    data = chats(tmp_path / "chats.jsonl", ({"messages": chat(f"q{n}", "a")} for n in range(1000)))
    base = publish(tmp_path / "base", "llama", max_position_embeddings=512)
    stages = tune(study, base, data, "download,tokenize,train", global_batch_size=0)
    assert stages["train"].outputs["steps"] >= 100
    assert max(each["lr"] for each in steps_of(study)) == pytest.approx(2e-5)


@pytest.mark.parametrize(
    ("sequences", "epochs", "fitted"),
    [(12, 0, (1, 3)), (400, 0, (12, 3)), (2000, 0, (0, 2)), (5000, 0, (0, 0)), (400, 1, (4, 0))],
)
def test_a_small_set_gets_more_epochs_and_then_a_smaller_batch(sequences, epochs, fitted):
    assert fitted_to_small_set(sequences, 32, epochs) == fitted


@pytest.mark.slow
def test_a_trained_tokenizer_has_chatmls_tokens_and_the_users_within_its_size(study):
    from tokenizers import Tokenizer

    study.run("stages=download,tokenize", "data.special_tokens=[<tool>]", "data.vocab_size=280")
    [path] = Path(study.workdir).glob("data/tokenizers/*/files/tokenizer.json")
    tokenizer = Tokenizer.from_file(str(path))
    assert (len(tokenizer.encode("<|im_start|><tool><|im_end|>").ids), tokenizer.get_vocab_size()) == (3, 280)


@pytest.mark.slow
def test_a_token_that_only_the_bases_config_lists_is_kept(study, tmp_path):
    from transformers import AutoTokenizer

    config = Path(base := publish(tmp_path / "base", "llama"), "tokenizer_config.json")
    listed = {"258": {"content": "<part>", "special": False, "normalized": False}}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"added_tokens_decoder": listed}))
    tune(study, base, stages="download,tokenize")
    [stored] = study.workdir.glob("data/tokenizers/*/files")
    ours, theirs = (AutoTokenizer.from_pretrained(each).encode("a<part>") for each in (stored, base))
    assert ours == theirs == [64, 258]


@pytest.mark.slow
def test_two_models_that_differ_only_in_their_templates_each_keep_their_own(study, tmp_path):
    data, tokens = chats(tmp_path / "chats.jsonl", [{"messages": chat("q", "a")}]), []
    for name in ("short", "longer"):
        template = Path(base := publish(tmp_path / name, "llama"), "chat_template.jinja")
        template.write_text(name + template.read_text())
        tokens.append(tune(study, base, data, "download,tokenize", name)["tokenize"].outputs["tokens"])
    assert tokens[1] == tokens[0] + 1
