import json

import pytest

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.model import Manifest, UploadJob
from jobs.model.folders import checksum
from tests.model.hub import TOKEN, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    with serving() as hub:
        yield hub


@pytest.fixture
def upload(hub, tmp_path):
    from jobs.model import hub_upload

    (weights := tmp_path / "weights").write_bytes(b"w" * 5000)
    name = "model-00001-of-00001.safetensors"
    manifest = Manifest(model="gpt", step=1, files={name: checksum(weights)})
    job = UploadJob(address="hf://us/gpt", endpoint=hub.url, manifest=manifest, sources={name: str(weights)})
    return lambda **changes: hub_upload.upload(job.model_copy(update=changes))


def test_an_export_arrives_in_a_private_repository_as_a_model_that_loads(study, undisturbed, hub, command):
    from transformers import AutoModelForCausalLM

    study.copy(undisturbed[0])
    study.use({"kind": "mock", "env": {"HF_HUB_DISABLE_XET": 1}})
    settings = [
        "export.formats=huggingface",
        "export.upload=hf://us/gpt",
        f"export.upload_endpoint={hub.url}",
    ]
    command("export", "gpt", *(f"--set={each}" for each in [*settings, "secrets.HF_TOKEN=env:HF_TOKEN"]))
    assert (hub.private, hub.commits, json.loads(hub.files["manifest.json"])["step"]) == (True, 1, 60)
    (folder := study.folder / "downloaded").mkdir()
    for name, content in hub.files.items():
        (folder / name).write_bytes(content)
    assert AutoModelForCausalLM.from_pretrained(folder).config.hidden_size == 32


def test_a_public_repository_is_written_only_when_that_is_asked_for(hub, upload):
    hub.private, hub.files = False, {"model.safetensors": b"of an earlier model", "notes.md": b""}
    with pytest.raises(Mistake, match=r"is public\. Set export\.public"):
        upload()
    upload(public=True)
    assert sorted(hub.files) == ["manifest.json", "model-00001-of-00001.safetensors", "notes.md"]


def test_a_garbled_file_is_tried_again_and_a_wrong_token_is_not(hub, upload, monkeypatch):
    hub.garbles = True
    with pytest.raises(TransientError, match="isn't as it was sent"):
        upload()
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(Mistake, match="Put HF_TOKEN"):
        upload()
