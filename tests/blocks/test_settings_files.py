import pytest

from blocks.kinds import load_cluster
from blocks.parsing import parse_settings, with_assignments
from blocks.yaml_file import read_yaml
from flows.run_file import read_run_file
from jobs.contract.errors import Mistake
from jobs.contract.settings import parse_duration
from tasks.settings import RunSettings

CLEAN = "name: café\ntrain:\n  max_steps: 1000\nresources:\n  tokenize: {time_limit: 3600}\n"


@pytest.fixture
def load(tmp_path):
    def loaded(content, *assignments):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return parse_settings(RunSettings, with_assignments(read_yaml(tmp_path / "run.yaml"), assignments))

    return loaded


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("  ", "\xa0 ").replace("name: ", "name:\xa0").encode(),
        CLEAN.replace("3600", "1:00:00"),
        CLEAN.replace("3600", "1h"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "01000"),
        f"---\n{CLEAN}export:\n  # formats: [gguf]\n",
    ],
)
def test_a_file_as_people_save_it_means_the_same(load, saved):
    assert load(saved) == load(CLEAN)


def test_a_no_break_space_inside_a_value_stays(load):
    assert load("evaluate:\n\xa0\xa0prompt:\xa0Oui\xa0!".encode()).evaluate.prompt == "Oui\xa0!"


@pytest.mark.parametrize("name", ["no", "1.10", "007", "2026-12-25", "1e5", "12:30"])
def test_a_name_stays_as_it_was_written(load, name):
    assert load(f"name: {name}").name == load("", f"name={name}").name == name


def test_scientific_notation_is_a_number(tmp_path):
    (tmp_path / "x.yaml").write_text("lr: 6e-4")
    assert read_yaml(tmp_path / "x.yaml") == {"lr": 0.0006}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trian: {}", 'unknown key "trian". Did you mean "train"?'),
        ("train: {max_step: 5}", 'unknown key "train.max_step". Did you mean "max_steps"?'),
        ("max_steps: 5", 'Did you mean "train.max_steps"?'),
        ("resources: {train: {partiton: a}}", 'Did you mean "partition"?'),
        ("resources: {tokenise: {}}", 'Did you mean "tokenize"?'),
        ("train: {nodes: two}", "train.nodes: should be a valid integer, not 'two'."),
        ("train: 5", "train: should be a section"),
        ("stages: [trian]", 'Did you mean "train"?'),
        ("name: a\nname: b", 'line 2: "name" is given twice'),
        ("train:\n\tnodes: 2", "Indent with spaces"),
        ("name: ../other", "name: it names a folder"),
        ("- a", "should hold `key: value` lines"),
        ("secrets: {HF_TOKEN: hf_abc}", "secrets.HF_TOKEN: give the secret's place"),
        (b"name: caf\xe9", "line 1: this is not UTF-8"),
        (b"#" * 2_000_000, "over 1 MiB"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_mistake_is_named_in_two_lines_at_most(load, content, message):
    with pytest.raises(Mistake) as refusal:
        load(content)
    assert message in str(refusal.value)
    assert len(str(refusal.value).splitlines()) <= 2
    assert "hf_abc" not in str(refusal.value)


def test_set_goes_over_the_file_and_keeps_text_as_text(load):
    settings = load(CLEAN, "train.nodes=3", "data.source=[0-9]*.jsonl #a: b", "stages=train,download")
    assert (settings.train.nodes, settings.train.max_steps) == (3, 1000)
    assert settings.data.source == "[0-9]*.jsonl #a: b"
    assert settings.stages == ["download", "train"]


def test_stage_resources_keep_only_their_own_keys_through_json(load):
    again = RunSettings.model_validate_json(load(CLEAN).model_dump_json())
    assert again.resources["tokenize"].model_fields_set == {"time_limit"}


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("10m", 600), ("1h 30m", 5400), ("1-12:00:00", 129600), (45, 45)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["10:00", "-5", "soon", "nan", True])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("kind: slrum", 'Did you mean "slurm"?'),
        ("workdir: /x", "kind is missing"),
        ("kind: mock\nfaults: [{node: node-3, kind: slow_link}]", 'Did you mean "node-03"?'),
        ("kind: mock\nfaults: [{kind: dies, at_stp: 3}]", 'Did you mean "at_step"?'),
        ("kind: slurm\nworkdir: /x\nssh: {hots: a}", 'Did you mean "host"?'),
    ],
)
def test_a_bad_cluster_file_is_named(tmp_path, content, message):
    (tmp_path / "cluster.yaml").write_text(content)
    with pytest.raises(Mistake, match=r"cluster\.yaml") as refusal:
        load_cluster("cluster.yaml", tmp_path)
    assert message in str(refusal.value)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "cluster.yaml").touch()
    with pytest.raises(Mistake, match=r"doesn't exist\. Did you mean .*cluster\.yaml"):
        load_cluster("cluster.yml", tmp_path)


@pytest.mark.parametrize("written", ["100,000", "$100000", "100.000", "2.500", "100k", "true"])
def test_a_budget_that_could_be_misread_is_refused(tmp_path, written):
    (file := tmp_path / "run.yaml").write_text(f"budget:\r\n  cost: {written}\r\n", encoding="utf-8-sig")
    with pytest.raises(Mistake, match=r"budget\.cost: "):
        read_run_file(file)
