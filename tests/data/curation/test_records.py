"""Curating chats, pairs and prompts."""

import json
import random

from benchmarks.planted_pairs import planted
from tests.data.curation.support import PROSE, Curated, index
from tests.data.support import save

CHANCE = random.Random(0)
LONG, NEARLY = planted(CHANCE, 0.95, 0.99, (300,))
# A question's first and last words must be the same.
LONG, NEARLY = (f"{PROSE[:60]} {each} {PROSE[:60]}" for each in (LONG, NEARLY))
OTHER, _ = planted(CHANCE, 0.95, 0.99, (300,))


def chat(*contents):
    roles = ("system", "user", "assistant")[-len(contents) :]
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]}


def test_chats_are_duplicates_only_if_each_part_is_alike_whatever_their_form(tmp_path):
    records = [
        chat(LONG, "Which city?", "Paris."),
        chat(LONG, "Which river?", "Seine."),
        chat(LONG, "Which city?", "Rome."),
        chat(OTHER, "Which city?", "Paris."),
        {"system": LONG, "prompt": "Which city?", "completion": "Paris.", "id": 7},
        chat(NEARLY, "Which city?", "Paris."),
        chat("a b", "c"),
        chat("a", "b c"),
        {"unreadable": 1},
    ]
    found = Curated(tmp_path, records, format="chat")
    assert (found.dropped, found.exact, found.near) == ([[4, 5]], 1, 1)


def test_pairs_of_one_prompt_are_kept_unless_both_answers_repeat(tmp_path):
    answers = [("yes", "no"), ("yes", "maybe"), ("no", "yes"), ("yes", "no")]
    pairs = [{"prompt": LONG, "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    assert Curated(tmp_path, [*pairs, pairs[1] | {"prompt": NEARLY}], format="pairs").dropped == [[3, 4]]


def test_prompts_with_another_right_answer_are_kept_and_a_benchmarks_are_not(tmp_path):
    benchmarks = index(tmp_path, save(tmp_path / "b.jsonl", json.dumps({"question": PROSE}).encode()))
    prompts = [{"prompt": text, "answer": n} for text, n in ((LONG, 1), (NEARLY, 2), (NEARLY, 1), (PROSE, 3))]
    assert Curated(tmp_path, prompts, format="prompts", benchmarks=benchmarks).dropped == [[2, 3]]


def test_a_few_words_that_make_another_example_keep_it(tmp_path):
    asked = [f"{LONG} Is it long?", f"{LONG} Is it short?", f"Is it long? {LONG}", f"Is it short? {LONG}"]
    sums = [chat("Add them.", f"{LONG} So it is {number}.") for number in (7, 13)]
    assert Curated(tmp_path, [*(chat(each, "Yes.") for each in asked), *sums], format="chat").dropped == [[]]
    tasks = [{"prompt": "Solve it.", "tests": f"assert f() == {n % 3}", "id": n} for n in range(4)]
    assert Curated(tmp_path, tasks, format="prompts").dropped == [[3]]
