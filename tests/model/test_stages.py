"""The three stages as jobs on the mock cluster."""

import json
import os
import shutil
from pathlib import Path

import pytest

from jobs.contract.errors import Mistake
from tasks.model.convert import convert
from tasks.model.evaluate import evaluate
from tasks.model.export import export
from tasks.reporting.report import Display

pytestmark = pytest.mark.slow


class Views(Display):
    def __init__(self):
        self.by_key = {}

    def publish(self, stage, view):
        self.by_key[view.key] = view


@pytest.fixture
def pipeline(mock_run, corpus, tmp_path, preloaded_python):
    """Runs the stages on a run with two checkpoints, and gives each one's state and the views."""
    from tests.model.samples import make_model, save_checkpoint, trained_at

    folder = tmp_path / "runs/sample"
    save_checkpoint(make_model("llama", seed=1), folder, step=5, validation_loss=2.0)
    trained = trained_at(save_checkpoint(make_model("llama"), folder, step=10, validation_loss=3.0))

    def run_stages(stages="convert,evaluate,export", **settings):
        run, views = mock_run({"python": preloaded_python}, stages=stages, **settings), Views()
        run.report.displays.append(views)
        model = convert(run, trained, corpus)
        export(run, model, evaluate(run, model))
        return run.report.state.stages, views.by_key

    return run_stages


def jobs(stages):
    return [len(stages[name].jobs) for name in ("convert", "evaluate", "export")]


def test_each_change_redoes_only_what_it_touches(pipeline, bucket, s3_endpoint, monkeypatch):
    first, views = pipeline()
    assert jobs(first) == [1, 1, 1]
    assert Path(first["convert"].outputs["model_dir"], "README.md").exists()
    assert Path(first["export"].outputs["onnx"], "model.onnx").exists()
    assert [row["result"] for row in views["evaluation"].rows] == ["loss", "perplexity", "bits_per_byte"]
    assert first["evaluate"].headlines["Sample"] == views["sample"].text != ""
    perplexity = first["evaluate"].outputs["perplexity"]
    assert f"perplexity {perplexity:,.1f}" in first["evaluate"].headlines["Held-out loss"]

    again, views_again = pipeline(convert={"checkpoint": 10}, export={"gguf_dtype": "q8_0"})
    for name in ("convert", "evaluate", "export"):
        assert again[name].status == "cached"
        assert (again[name].outputs, again[name].headlines) == (first[name].outputs, first[name].headlines)
    assert views_again == views

    met, views = pipeline(evaluate={"at_most": {"perplexity": perplexity + 1}, "batch_size": 2})
    assert jobs(met) == [0, 0, 0]
    assert views["evaluation"].rows[1]["threshold"].endswith(": met")
    for stages in ("convert,evaluate,export", "export"):
        with pytest.raises(Mistake, match=r"isn't exported: perplexity is .* at most 2\."):
            pipeline(stages, evaluate={"at_most": {"perplexity": 2}})
    with pytest.raises(Mistake, match="Add evaluate to the stages"):
        pipeline("export", evaluate={"at_most": {"perplexity": 1e9}, "max_tokens": 100})

    # From here the job has no credentials but those of the run file.
    secrets = {name: f"env:MY_{name}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    for name in secrets:
        monkeypatch.setenv(f"MY_{name}", os.environ[name])
        monkeypatch.delenv(name)
    more = {
        "formats": "onnx,triton,gguf,huggingface",
        "upload": f"s3://{bucket.name}/a",
        "upload_endpoint": s3_endpoint,
    }
    added, _ = pipeline("export", export=more, secrets=secrets)
    outputs = added["export"].outputs
    assert jobs(added) == [0, 0, 4]
    assert outputs["onnx"] == first["export"].outputs["onnx"]
    assert "| perplexity |" in Path(outputs["huggingface"], "README.md").read_text()
    prefix = outputs["upload"].split("/", 3)[3]
    manifest = json.load(bucket.Object(f"{prefix}/manifest.json").get()["Body"])
    assert {entry.key for entry in bucket.objects.all()} == {
        f"{prefix}/{n}" for n in [*manifest["files"], "manifest.json"]
    }
    assert manifest["results"]["perplexity"] == perplexity

    shutil.rmtree(outputs["triton"])
    assert jobs(pipeline("export", export=more, secrets=secrets)[0]) == [0, 0, 1]

    best, _ = pipeline("convert", convert={"checkpoint": "best"})
    assert "from step 5 of 10" in Path(best["convert"].outputs["model_dir"], "README.md").read_text()
    assert jobs(pipeline("convert", convert={"checkpoint": 5})[0]) == [0, 0, 0]
    with pytest.raises(Mistake, match=r"no checkpoint of step 7. The run has steps 5, 10"):
        pipeline("convert", convert={"checkpoint": 7})


def test_a_stage_alone_says_what_is_missing(pipeline):
    with pytest.raises(Mistake, match="needs the output of convert"):
        pipeline("export")
