"""Small inputs that stand for huge ones are refused, in a process whose memory is capped."""

import json
import subprocess
import sys

import pytest

from blocks.yaml_file import read_yaml
from jobs.contract.data import expand_ranges, parse_shards

PROGRAM = """
import json, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (1500 << 20,) * 2)
from blocks.secrets import resolve_secret
from jobs.contract.errors import Mistake
from tasks.validate.plan import named_nodes
from flows.run_file import read_run_file
from tasks.train.recipes import resolve_recipe

for name, (text, assignments) in json.load(sys.stdin).items():
    Path("run.yaml").write_text(text)
    try:
        settings, _ = read_run_file(Path("run.yaml"), assignments)
        resolve_recipe(settings.train), named_nodes(settings.validation)
        [resolve_secret(place) for place in settings.secrets.values()]
        print(json.dumps([name, "accepted"]))
    except Mistake as error:
        print(json.dumps([name, str(error)]))
"""
TOO_MUCH, TOO_DEEP = "more than 100,000 values or 4 MiB", "nested more than 50 levels"
ALIASES = "[&a0 [x], " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)) + "]"
MERGES = "m0: &m0 {a: 1}\n" + "".join(f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}\n" for n in range(22))
CHAIN = "c0: &c0 []\n" + "".join(f"c{n + 1}: &c{n + 1} [*c{n}]\n" for n in range(99))
CASES = {
    "aliases": (f"name: {ALIASES}", [], TOO_MUCH),
    "aliases in --set": ("", [f"name={ALIASES}"], TOO_MUCH),
    "aliases of a long text": (f"name: [&a {'x' * 100_000}{', *a' * 9000}]", [], TOO_MUCH),
    "merge keys": (MERGES, [], TOO_MUCH),
    "an alias in itself": ("train: &a {overrides: *a}", [], "inside what it names"),
    "many values": (f"name: [{'x,' * 500_000}]", [], TOO_MUCH),
    "many unknown keys": ("".join(f"k{n}: 1\n" for n in range(5000)), [], 'unknown key "k0"'),
    "brackets": (f"name: {'[' * 5000}", [], TOO_DEEP),
    "dashes": (f"name:\n  {'- ' * 5000}x", [], TOO_DEEP),
    "depth by aliases": (CHAIN, [], TOO_DEEP),
    "brackets in --set": ("", [f"name={'[' * 5000}"], TOO_DEEP),
    "dots in --set": ("", [f"{'a.' * 5000}a=1"], TOO_DEEP),
    "two ranges": ("data: {source: '/x/{0..99999}/{0..99999}.jsonl'}", [], "10,000,000,000 addresses"),
    "a list of ranges": (f"data: {{source: {['/{0..99999}'] * 500}}}", [], "at most 100,000"),
    "long addresses": ("", [f"data.source=/{'x' * 50_000}{{0..99999}}"], "200 MB in all"),
    "many ranges": ("", [f"data.source=/{'{1..1}' * 5000}"], "at most 16 ranges"),
    "a long range": ("", [f"data.source=/{{0..{'9' * 5000}}}"], "must hold 1 to 100,000"),
    "a long shard": ("", [f"data.shards=0-{'9' * 5000}"], "not a range of shards"),
    "node ranges": ("", ["validation.nodelist=a[0-9999]b[0-9999]"], "more than 100,000 nodes"),
    "long node numbers": ("", [f"validation.nodelist=a[{10**30}-{10**30 + 10**12}]"], "more than 100,000"),
    "open node ranges": ("", [f"validation.nodelist=a{'[' * 100_000}"], "can't read"),
    "a long integer": (f"retries: {'9' * 500_000}", [], "retries: should be a finite number"),
    "nearly an integer": (f"retries: {'9' * 500_000}x", [], "retries:"),
    "a tagged integer": (f"retries: !!int {'9' * 5000}", [], "is not YAML"),
    "a wrong tag": ("teardown: !!bool maybe", [], "is not YAML"),
    "a wrong tag in --set": ("", ["retries=[!!int [1]]"], "retries: should be a valid integer"),
    "a long duration": (f"train: {{max_time: '{'9' * 400}:00:00'}}", [], "is not a duration"),
    "an endless config": ("train: {model: {config: /dev/zero}}", [], "over 4 MiB"),
    "a deep config": ("train: {model: {config: 60.json}}", [], TOO_DEEP),
    "a very deep config": ("train: {model: {config: 500000.json}}", [], TOO_DEEP),
    "an endless secret": ("secrets: {A: 'file:/dev/zero'}", [], "too large for a secret"),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for depth in (60, 500_000):
        (folder / f"{depth}.json").write_text("[" * depth + "]" * depth)
    asked = json.dumps({name: case[:2] for name, case in CASES.items()})
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], input=asked, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_in_a_few_words(answers, name):
    assert CASES[name][2] in answers[name]
    assert len(answers[name]) < 600


def test_aliases_and_merges_within_the_limits_are_read(tmp_path):
    (tmp_path / "x.yaml").write_text("a: &a {x: 1, y: [2]}\nb: {<<: *a, x: 3}\nc: [*a, *a]")
    plain = {"x": 1, "y": [2]}
    assert read_yaml(tmp_path / "x.yaml") == {"a": plain, "b": {"x": 3, "y": [2]}, "c": [plain, plain]}


def test_ranges_within_the_limits_are_written_out():
    assert expand_ranges("/{0..1}/{a}/{09..10}.x") == [
        f"/{a}/{{a}}/{b}.x" for a in "01" for b in ("09", "10")
    ]
    assert parse_shards(",".join(f"{n}-99999" for n in range(20_000))) == list(range(100_000))
