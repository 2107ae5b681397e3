"""What can't work is refused before any job."""

import pytest
from pydantic import ValidationError
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.model import ConvertSettings, EvaluateSettings, ExportSettings
from jobs.contract.train import Checkpoint, checkpoint_folder
from tasks.model.convert import convert
from tasks.model.evaluate import evaluate
from tasks.model.export import check_tokenizer, export

SYNTHETIC = {"source": "synthetic"}
GGUF = {"formats": "gguf"}


def check(run):
    for stage in (convert, evaluate, export):
        stage.admit(run)


def custom(**config):
    return {"model": {"config": config}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"convert": {"checkpoint": 300}}, "step 300 has no checkpoint, and will get none"),
        ({"convert": {"checkpoint": 30}}, "checkpoint_every is 50"),
        ({"convert": {"checkpoint": 50}, "train": {"checkpoint_every": "10m"}}, "will get none"),
        ({"convert": {"checkpoint": 170}, "train": {"checkpoint_every": 10}}, "keep_checkpoints to 4"),
        ({"convert": {"checkpoint": "best"}, "train": {"split": "1,0,0"}}, "no validation data"),
        ({"train": {"engine": "nemo1"}}, "become a .nemo file"),
        ({"data": SYNTHETIC, "export": GGUF}, "GGUF needs a tokenizer"),
        (
            {"data": SYNTHETIC, "export": {"formats": "triton", "triton_backend": "vllm"}},
            "vLLM needs a tokenizer",
        ),
        ({"data": SYNTHETIC, "evaluate": {"tasks": "piqa"}}, "has no tokenizer"),
        ({"data": SYNTHETIC, "evaluate": {"at_most": {"loss": 3}}}, "holds no data out"),
        ({"evaluate": {"at_most": {"perplexty": 3}}}, 'Did you mean "perplexity"'),
        ({"evaluate": {"tasks": "piqa", "at_least": {"race/acc": 0.3}}}, '"race" is not in evaluate.tasks'),
        ({"evaluate": {"text": "absent.txt"}}, "there is no file .*absent.txt"),
        ({"evaluate": {"tasks": "mine", "task_dir": "absent"}}, "there is no folder .*absent"),
        ({"evaluate": {"task_dir": "."}}, "name the tasks"),
        (
            {"evaluate": {"at_most": {"loss": 3}}, "stages": "train,convert,export"},
            "Add evaluate to the stages",
        ),
        ({"export": GGUF, "train": custom(model_type="gpt_neox")}, "can't hold a gpt_neox model"),
        ({"export": GGUF, "train": custom(model_type="llama", hidden_act="relu")}, "hidden_act: relu"),
        (
            {"export": GGUF, "train": custom(model_type="llama", rope_scaling={"type": "dynamic"})},
            "dynamic scaling",
        ),
        ({"train": custom(model_type="mamba")}, "keeps other state"),
        ({"export": {"formats": [], "upload": "s3://bucket"}}, "nothing to upload"),
    ],
)
def test_refused(mock_run, settings, message):
    with pytest.raises(Mistake, match=message):
        check(mock_run(**settings))


def test_a_step_is_accepted_if_it_will_be_there_at_the_end(mock_run):
    check(mock_run(convert={"checkpoint": 180}, train={"checkpoint_every": 10}))
    run = mock_run(convert={"checkpoint": 37}, train={"max_steps": 100})
    with pytest.raises(Mistake):
        check(run)
    folder = checkpoint_folder(f"{run.dir}/checkpoints", 37)
    run.write(f"{folder}/checkpoint.json", Checkpoint(path="", id="preempted", step=37))
    check(run)


@pytest.mark.parametrize(
    ("settings", "extra"), [({"export": GGUF}, "gguf"), ({"evaluate": {"tasks": "launcher"}}, "eval")]
)
def test_a_missing_extra_is_named(mock_run, monkeypatch, settings, extra):
    monkeypatch.setattr("tasks.runtime.job_code.find_spec", lambda module: None)
    with pytest.raises(Mistake, match=rf"\[{extra}\]"):
        check(mock_run(**settings))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": models.WordPiece()}, "neither a byte-level BPE"),
        ({"pre_tokenizer": pre_tokenizers.Metaspace()}, "neither a byte-level BPE"),
        ({"normalizer": normalizers.Lowercase()}, r"normalizes text \(Lowercase\)"),
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}, "splits words as none"),
    ],
)
def test_a_tokenizer_that_gguf_cant_hold(mock_run, tmp_path, parts, message):
    counts = dict.fromkeys(["documents", "tokens", "vocab_size", "eod_id"], 0)
    corpus = Corpus(fingerprint="", prefixes=[], shard_tokens=[], tokenizer_dir=str(tmp_path), **counts)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(f"{tmp_path}/tokenizer.json")
    check_tokenizer(mock_run(export=GGUF), corpus)

    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(f"{tmp_path}/tokenizer.json")
    check_tokenizer(mock_run(), corpus)
    with pytest.raises(Mistake, match=message):
        check_tokenizer(mock_run(export=GGUF), corpus)


def test_settings_are_read_as_people_write_them():
    assert [ConvertSettings(checkpoint=c).checkpoint for c in ("50", "step-00000050", "best")] == [
        50,
        50,
        "best",
    ]
    assert ExportSettings(formats="gguf, onnx,gguf", upload="s3://bucket/a/").model_dump(
        exclude_defaults=True
    ) == {
        "formats": ["gguf", "onnx"],
        "upload": "s3://bucket/a",
    }
    assert len(EvaluateSettings(tasks="piqa,launcher,mine").tasks) == 8


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (ConvertSettings, {"checkpoint": "last"}),
        (ConvertSettings, {"checkpoint": True}),
        (ConvertSettings, {"checkpoint": 0}),
        (ExportSettings, {"upload": "bucket/prefix"}),
        (ExportSettings, {"upload_endpoint": "https://me:password@store.example"}),
        (EvaluateSettings, {"at_most": {"loss": "nan"}}),
    ],
)
def test_bad_values(kind, settings):
    with pytest.raises(ValidationError):
        kind(**settings)
