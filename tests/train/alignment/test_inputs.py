"""The records and the settings that the trl engine takes and refuses."""

import json
import re
from pathlib import Path

import pytest

from flows.pipeline import show_pipeline
from jobs.contract.errors import Mistake
from jobs.contract.shards import Input, ShardRequest, StoredTokenizer, TokenizeRequest
from jobs.contract.tokenizer_files import tokenizer_digest
from tasks.train.engines.trl import trl_options
from tests.planning.test_plan import GPUS
from tests.train.alignment.samples import settings, write
from tests.train.fine_tuning.samples import CHATML, publish

USER, YES, NO = (
    {"role": role, "content": text} for role, text in [("user", "Q?"), ("assistant", "y"), ("assistant", "n")]
)
ASKED = "<|im_start|>user\nQ?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def tokenized(tokenizer, tmp_path):
    from tokenizers import Tokenizer

    from jobs.data.record_shards import tokenize_records

    def rows(records, holds="pairs", template=CHATML, **request):
        path = records if isinstance(records, str) else write(tmp_path / "rows.jsonl", records)
        digest = tokenizer_digest(Path(tokenizer, "tokenizer.json").read_bytes(), 257)
        stored = StoredTokenizer(folder=tokenizer, digest=digest, vocab_size=258, eod_id=257)
        shard = ShardRequest(inputs=[Input(path=path, label="rows")], prefix=f"{tmp_path}/0")
        keys = {"tokenizer": stored, "reading": {"format": holds}, "chat_template": template, "context": 64}
        counted = tokenize_records(shard, TokenizeRequest(shards={0: shard}, **keys | request)).irregular
        decode = Tokenizer.from_file(f"{tokenizer}/tokenizer.json").decode
        lines = map(json.loads, (tmp_path / "0.records").read_text().splitlines())
        return [[decode(v, False) for k, v in row.items() if k.endswith("_ids")] for row in lines], counted

    return rows


@pytest.mark.slow
def test_every_form_of_a_pair_gives_the_same_tokens(tokenized, tmp_path):
    forms = [
        {"prompt": "Q?", "chosen": "y", "rejected": "n"},
        {"system": "", "question": "Q?", "chosen": "y", "rejected": "n"},
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"chosen": repr([USER, YES]), "rejected": json.dumps([USER, NO])},
        {"prompt": "Q?", "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]},
        {
            "conversations": [{"from": "human", "value": "Q?"}],
            "chosen": {"from": "gpt", "value": "y"},
            "rejected": NO,
        },
        {"prompt": ASKED, "chosen": "y<|im_end|>\n", "rejected": "n<|im_end|>\n"},
    ]
    expected = [ASKED, "y<|im_end|>\n", "n<|im_end|>\n"]
    assert tokenized(forms)[0] == [expected] * len(forms)
    (table := tmp_path / "rows.csv").write_text("\ufeffPrompt;Chosen;Rejected\r\nQ?;y;n\r\n")
    assert tokenized(str(table))[0] == [expected]


@pytest.mark.slow
def test_text_stays_text_for_a_model_with_no_template_and_so_does_a_dialogue(tokenized):
    assert tokenized([{"prompt": "2+2=", "chosen": "4", "rejected": "5"}], template="")[0] == [
        ["2+2=", "4<|im_end|>", "5<|im_end|>"]
    ]
    dialogue = {"chosen": "Human: Hi. Assistant: Hello", "rejected": "Human: Hi. Assistant: Hush"}
    assert tokenized([dialogue])[0] == [["Human: Hi. Assistant:", " Hello<|im_end|>", " Hush<|im_end|>"]]


@pytest.mark.slow
def test_what_is_cut_or_left_out_is_counted(tokenized):
    sizes = [
        ("Q?", "y" * 99, "n"),
        ("Q" * 99, "y", "n"),
        ("Q?", "y", "y"),
        ("Q?", "y" * 99 + "1", "y" * 99 + "2"),
    ]
    rows, counted = tokenized(
        [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in sizes]
    )
    assert (len(rows), counted.truncated, counted.unanswered, counted.tied) == (1, 1, 1, 2)
    rows, counted = tokenized([{"messages": [USER, YES]}, {"problem": "Q" * 99}], "prompts")
    assert (rows, counted.unanswered) == ([[ASKED]], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "keys", "said"),
    [
        ({"prompt": "Q?", "chosen": "y"}, {}, 'no "rejected"'),
        ({"prompt": "Q?", "chosen": "y", "rejected": [NO]}, {}, "the other is messages"),
        ({"chosen": [USER, YES], "rejected": [USER | {"content": "R?"}, NO]}, {}, "different prompts"),
        ({"chosen": [USER, YES], "rejected": [USER, NO]}, {"template": ""}, "has no chat template"),
        ({"ask": "Q?", "chosen": "It is y", "rejected": "It is n"}, {}, 'Is it in "ask"'),
        (
            {"prompt": "Q?", "chosen": "[{'role': 'assistant'} {'role': 'user'}]", "rejected": "n"},
            {},
            "as Python prints",
        ),
        ({"text": "Q?"}, {"holds": "prompts"}, 'no "prompt"'),
        ({"prompt": "Q?"}, {"holds": "prompts", "needs_answers": True}, 'no "answer"'),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tokenized, record, keys, said):
    with pytest.raises(Mistake, match=f"rows, line 2.*{said}"):
        tokenized([{"prompt": "Q?", "chosen": "y", "rejected": "n", "answer": 0}, record], **keys)


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ({"overrides": {"bta": 0.2}}, 'Did you mean "beta"'),
        ({"overrides": {"num_generations": 4}}, "no option of TRL's dpo"),
        ({"overrides": {"learning_rate": 1e-5}}, "Set train.optimizer instead"),
        ({"init_from": ""}, "Name one in train.init_from"),
        ({"engine": "torch", "overrides": {}, "trl": {"method": "reward"}}, "is for train.engine: trl"),
        ({"trl": {"method": "grpo"}}, "needs a train.trl.reward"),
        ({"trl": {"reward": "answer"}}, "is for method grpo"),
        ({"trl": {"method": "grpo", "reward": "rewards.py:vowel"}}, 'Did you mean "vowels"'),
        ({"trl": {"method": "grpo", "reward": "absent.py:vowels"}}, "absent.py"),
        ({"global_batch_size": 20}, "multiple of the 16 processes"),
        ({"tensor_parallel": 2}, "doesn't take that"),
        ({"optimizer": {"name": "muon"}}, "takes AdamW"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_job(rewards, tmp_path, monkeypatch, train, said):
    monkeypatch.chdir(tmp_path)
    given = settings("team/model", "/fsx/pairs.jsonl", **{"global_batch_size": 0} | train)
    with pytest.raises(Mistake, match=re.escape(said)):
        show_pipeline(given, GPUS)


def test_sharding_that_would_not_be_applied_is_refused(study):
    with pytest.raises(Mistake, match="silently replicate"):
        show_pipeline(settings("team/model", str(study.text), data_parallel="sharded"), study.cluster)


@pytest.mark.parametrize(
    ("method", "rank", "rate"), [("dpo", 0, 1e-6), ("dpo", 16, 1e-5), ("reward", 0, 1e-5), ("grpo", 0, 1e-6)]
)
def test_each_method_has_its_rate_and_a_batch_that_the_gpus_share(method, rank, rate):
    keys = {"trl": {"method": method, "reward": "answer" * (method == "grpo")}, "lora": {"rank": rank}}
    given = settings("team/model", "/fsx/rows.jsonl", nodes=3, global_batch_size=0, **keys)
    plan = show_pipeline(given, GPUS)["plan"]
    assert (plan["lr"], plan["global_batch_size"], plan["tokens"]) == (rate, 48, None)


@pytest.mark.slow
def test_the_listed_options_are_trls():
    import trl

    for method, config in {"dpo": trl.DPOConfig, "reward": trl.RewardConfig, "grpo": trl.GRPOConfig}.items():
        assert set(trl_options()[method].split()) <= config.__dataclass_fields__.keys()


@pytest.mark.parametrize(
    ("completion", "answer", "is_so"),
    [
        ("3 + 4 is 7.", 7, True),
        ("It is 7, or 8", 7, False),
        ("So \\boxed{1,200} after 3 steps", "She has 2 bags.\n#### 1200", True),
        ("<think>5?</think>The answer is -0.5.", "\\boxed{-\\frac{1}{2}}", True),
        ("10-3", "-3", False),
        ("17", 7, False),
        ("<answer> Paris </answer>", "paris", True),
        ("Not Paris", "Paris", False),
        ("", 0, False),
        ("**Answer:**\n18", 18, True),
        ("The final answer is:\n\n$18", 18, True),
        ("The answer is 18. She has 3 left.", 18, True),
        ("\\boxed{18}\nThe answer is correct.", ["18"], True),
        ("#### Step 1\nAdd them to get 18", 18, True),
        ("#### Step 1\nAdd them to get 18", 1, False),
        ("\\boxed{2\\sqrt{3}}", 3, False),
        ("\\boxed{2\\sqrt{3}}", "2 \\sqrt{3}", True),
        ("\\boxed{x^2}", 2, False),
        ("\\boxed{.5}", 5, False),
        ("\\boxed{.5}", 0.5, True),
        ("\\boxed{1{,}000 \\text{ eggs}}", 1000, True),
        ("\\boxed{0.00001}", 1e-05, True),
    ],
)
def test_the_check_of_final_answers(completion, answer, is_so):
    from jobs.train.engines.trl.final_answers import is_right

    assert is_right(completion, {"answer": answer}) is is_so
