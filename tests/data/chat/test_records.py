"""Chats as people have them, and templates of their own."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.contract.data import ReadingSettings
from jobs.contract.shards import Input
from jobs.data.chat.masks import mask_chat
from jobs.data.chat.records import BadChat, read_chat
from jobs.data.documents import Reader
from tests.data.chat.support import CALL, DEFAULT, TOOLS, learnt, template_of, turns, with_a_call

SYSTEM = {"role": "system", "content": "Be brief."}
PAIR = turns("Add.\n\n2 and 2", "4")
AS_TEXT = CALL | {"function": {"name": "tide", "arguments": '{"port": "Oslo"}'}}
NAMELESS = {"type": "function", "function": CALL["function"]}


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"instruction": "Add.", "input": "2 and 2", "output": "4"}, PAIR),
        (
            {"instruction": "Add.\n\n2 and 2", "input": "", "output": "4", "system": "Be brief."},
            [SYSTEM, *PAIR],
        ),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            turns("a", "b"),
        ),
        (
            {"messages": turns([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "c")},
            turns("ab", "c"),
        ),
        ({"messages": json.dumps(PAIR)}, PAIR),
        ({"instruction": "Add.", "context": "2 and 2", "response": "4"}, PAIR),
        ({"system_prompt": "Be brief.", "question": "Add.\n\n2 and 2", "response": "4"}, [SYSTEM, *PAIR]),
        ({"messages": PAIR[:1], "completion": "4"}, PAIR),
        ({"messages": [*PAIR, {"role": "user", "content": "Thanks."}]}, PAIR),
        (
            {"messages": turns("a", [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "b"}])},
            [*turns("a"), {"role": "assistant", "content": "b", "reasoning_content": "Hm."}],
        ),
        ({"messages": [each | {"tool_calls": None, "name": None} for each in PAIR], "tools": None}, PAIR),
        ({"messages": with_a_call(AS_TEXT, content=None)}, with_a_call()),
    ],
)
def test_each_form_is_read_as_the_clean_one(written, clean):
    assert read_chat(written) == read_chat({"messages": clean})


def test_tools_may_be_json_text():
    messages = with_a_call()
    assert read_chat({"messages": messages, "tools": json.dumps(TOOLS)}).tools == TOOLS


def test_a_tables_padding_is_not_learnt(tmp_path):
    other = {"type": "function", "function": {"name": "ferry", "arguments": {"route": "north"}}}
    records = [{"messages": with_a_call(each)} for each in (NAMELESS, other)]
    pq.write_table(pa.Table.from_pylist(records), path := tmp_path / "chats.parquet")
    template = template_of(DEFAULT, tmp_path)
    reader = Reader(
        [Input(path=str(path), label=path.name)],
        ReadingSettings(format="chat"),
        lambda record: mask_chat(template, read_chat(record)).text,
    )
    texts = [text.decode() for batch in reader.batches() for text in batch.texts]
    assert texts == [mask_chat(template, read_chat(each)).text for each in records]
    assert '{"name": "tide", "arguments": {"port": "Oslo"}}' in texts[0]


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": "hello"}, "not a list of messages"),
        ({"messages": turns([{"type": "image", "url": "a.png"}], "A cat.")}, "such as an image"),
        ({"messages": [PAIR[0], PAIR[1] | {"weight": 0}]}, "with a weight of 1"),
        ({"messages": [PAIR[0], PAIR[1] | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"text": "hello"}, 'neither "messages"'),
    ],
)
def test_a_bad_record_says_why(record, said):
    with pytest.raises(BadChat, match=said):
        read_chat(record)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (DEFAULT, ["<think>t</think>b<|im_end|>\n", "d<|im_end|>\n"]),
        (
            "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{{ eos_token }}"
            "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}",
            ["b</s>", "d</s>"],
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}{{ m.content }}{% else %}"
            "{% generation %}{{ m.content[-1] }}{{ eos_token }}{% endgeneration %} {% endif %}{% endfor %}",
            ["b</s>", "d</s>"],
        ),
    ],
)
def test_the_assistants_parts_are_found(tmp_path, source, expected):
    template, messages = template_of(source, tmp_path), turns("a", "<think>t</think>b", "c", "d")
    assert learnt(template, {"messages": messages}) == expected
    assert learnt(template, {"prompt": messages[:3], "completion": messages[3:]}) == expected[1:]


def test_a_template_with_no_end_gets_one_for_a_single_answer_and_is_refused_for_more(tmp_path):
    template = template_of("{% for m in messages %}{{ m.content }};{% endfor %}", tmp_path)
    assert learnt(template, {"messages": turns("a", "b")}) == ["b;</s>"]
    with pytest.raises(BadChat, match="would never stop"):
        learnt(template, {"messages": turns("a", "b", "c", "d")})
