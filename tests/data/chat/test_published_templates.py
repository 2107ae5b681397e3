"""Masks under published templates, beside those of TRL's marked versions."""

import random
import re

import pytest

from jobs.data.chat.masks import mask_chat
from jobs.data.chat.records import BadChat, read_chat
from tests.data.chat.support import CALL, TOOLS, learnt, published, turns, with_a_call

WITH_TOOLS = [
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "qwen3_instruct_2507",
    "mistral_7b_v0_3",
    "mistral_nemo",
    "gptoss",
]
WITH_TOOLS += ["glm4moe"]
WITHOUT_TOOLS = ["llama3", "llama3_1_v2", "gemma", "gemma3", "mistral", "phi3", "phi3_5", "phi4", "phi4_mini"]
WITHOUT_TOOLS += ["deepseek_r1_distill", "deepseekv3", "deepseekv3_v5", "smollm2", "smollm3"]
FAMILIES = [*WITH_TOOLS, *WITHOUT_TOOLS]
PLAIN = turns("Which letter?", "A", "And then?", "B, or else C.")
SYSTEM = {"role": "system", "content": "Be brief."}
EMPTY_THOUGHT = re.compile(r"\n?<think>\s*</think>\s*")


def marked_by_trl(name, folder, record):
    template, chat = published(f"{name}_training", folder), read_chat(record)
    text = template.render(chat)
    return [text[start:stop] for start, stop in template.marks(chat)]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_learnt_text_is_what_trl_marks(name, tmp_path):
    records = [{"messages": PLAIN}]
    records += [{"messages": [SYSTEM, *PLAIN]}] * (name != "gemma")
    records += [{"messages": with_a_call(), "tools": TOOLS}] * (name in WITH_TOOLS)
    for record in records:
        theirs = "".join(marked_by_trl(name, tmp_path, record))
        assert "".join(learnt(published(name, tmp_path), record)) == theirs
        assert "".join(learnt(published(f"{name}_training", tmp_path), record)) == theirs


def test_qwen_3_differs_from_trl_only_by_the_earlier_thoughts_that_it_never_sees_at_inference(tmp_path):
    for record in ({"messages": PLAIN}, {"messages": with_a_call(), "tools": TOOLS}):
        *earlier, last = marked_by_trl("qwen3", tmp_path, record)
        expected = [*(EMPTY_THOUGHT.sub("", each) for each in earlier), last]
        assert learnt(published("qwen3", tmp_path), record) == expected


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "deepseekv3_v5", "gptoss", "smollm3"])
@pytest.mark.parametrize(
    "last", [{"reasoning_content": "Counting."}, {"content": "<think>Counting.</think>Four."}]
)
def test_the_last_answers_reasoning_is_learnt(name, last, tmp_path):
    *earlier, answer = turns("One?", "One.", "Two and two?", "Four.")
    text = learnt(published(name, tmp_path), {"messages": [*earlier, answer | last]})[-1]
    assert re.search(r"Counting\..*Four\.", text, re.DOTALL)


@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3"])
def test_mistrals_system_prompt_stays_where_inference_has_it(name, tmp_path):
    template, chat = published(name, tmp_path), read_chat({"messages": [SYSTEM, *PLAIN]})
    prompt = template.render(chat, chat.messages[:-1], prompts=True)
    assert "Be brief." in prompt
    assert mask_chat(template, chat).text.startswith(prompt)


@pytest.mark.parametrize(
    ("name", "record", "lost"),
    [
        ("smollm2", {"messages": with_a_call()}, "the call of 'tide'"),
        ("smollm2", {"messages": PLAIN, "tools": TOOLS}, 'the "tools"'),
        ("phi4", {"messages": with_a_call()}, "a message of the role 'tool'"),
        ("llama3", {"messages": [PLAIN[0], PLAIN[1] | {"thinking": "Hm."}]}, "the last answer's reasoning"),
        (
            "llama3_1",
            {"messages": with_a_call(content="Looking."), "tools": TOOLS},
            "the text beside a tool call",
        ),
    ],
)
def test_what_a_template_would_drop_is_refused_with_the_fix(name, record, lost, tmp_path):
    with pytest.raises(BadChat, match=f"drops {lost}. Give a data.chat_template"):
        learnt(published(name, tmp_path), record)


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3"])
def test_the_learnt_text_is_exactly_the_answers_however_they_resemble_the_template(name, tmp_path):
    template, rng = published(name, tmp_path), random.Random(name)
    words = [
        "A",
        "a",
        "user",
        "assistant",
        "model",
        "Assistant",
        "end",
        "|",
        ">",
        "INST",
        "ü",
        "犬",
        "0",
        "Zq0z",
    ]
    words += [*template.token_ids][:3] if "think" not in template.source else []
    frames = [
        each.split("Xx") for each in learnt(template, {"messages": turns("q", "Xx", "q", "Xx", "q", "Xx")})
    ]
    for _ in range(12):
        texts = [
            rng.choice([" ", "\n", ""]).join(rng.choices(words, k=rng.randint(1, 4)))
            for _ in range(2 * rng.randint(1, 4))
        ]
        messages, count = turns(*texts), len(texts) // 2
        wanted = [rng.random() < 0.7 or n == count - 1 for n in range(count)]
        for message, has_loss in zip(messages[1::2], wanted, strict=True):
            message["weight"] = int(has_loss)
        expected = [text.join(frames[-1 if n == count - 1 else 1]) for n, text in enumerate(texts[1::2])]
        assert learnt(template, {"messages": messages}) == [
            each for each, has_loss in zip(expected, wanted, strict=True) if has_loss
        ]
    assert all(template.token.search(ending) for _, ending in frames)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_nemo"])
def test_a_longer_chat_is_rendered_no_more_often(name, tmp_path, monkeypatch):
    template, counts = published(name, tmp_path), []
    learnt(template, {"messages": PLAIN})
    render = template.render
    monkeypatch.setattr(template, "render", lambda *args, **keys: counts.append(1) or render(*args, **keys))
    learnt(template, {"messages": PLAIN * 2})
    short = len(counts)
    assert len(learnt(template, {"messages": PLAIN * 100})) == 200
    assert len(counts) == 2 * short


@pytest.mark.parametrize("name", ["smollm3", "gptoss", "mistral_nemo"])
@pytest.mark.parametrize("system", ["", "Be brief. /no_think"])
def test_an_odd_system_prompt_and_a_last_question_change_nothing_that_is_learnt(name, system, tmp_path):
    template = published(name, tmp_path)
    messages = [SYSTEM | {"content": system}, *PLAIN, PLAIN[0]]
    assert learnt(template, {"messages": messages}) == learnt(template, {"messages": PLAIN})


@pytest.mark.parametrize("name", FAMILIES)
def test_an_empty_answer_is_learnt_with_its_end(name, tmp_path):
    template = published(name, tmp_path)
    assert template.token.search(learnt(template, {"messages": turns("a", "", "b", "c")})[0])


def test_a_second_call_in_one_turn_is_learnt_or_refused(tmp_path):
    messages = with_a_call()
    messages[1]["tool_calls"].append(CALL | {"function": {"name": "tide", "arguments": {"port": "Bergen"}}})
    record = {"messages": messages, "tools": TOOLS}
    assert re.search("Oslo.*Bergen", learnt(published("qwen2_5", tmp_path), record)[0], re.DOTALL)
    with pytest.raises(BadChat, match="drops the call of 'tide'"):
        learnt(published("gptoss", tmp_path), record)
