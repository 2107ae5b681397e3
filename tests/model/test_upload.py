import json
import random

import boto3
import pytest
from botocore.exceptions import ConnectionClosedError

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.model import Manifest, UploadJob
from jobs.model import upload as uploading
from jobs.model.folders import checksum
from jobs.model.upload import upload

pytestmark = pytest.mark.slow

PART = 5 << 20
CONTENT = {"onnx/config #1.json": b"{}", "onnx/model.onnx": random.Random(0).randbytes(2 * PART + 1000)}


@pytest.fixture
def job(tmp_path, bucket, s3_endpoint, monkeypatch):
    monkeypatch.setattr(uploading, "_PART_BYTES", PART)
    (tmp_path / "onnx").mkdir()
    for name, content in CONTENT.items():
        (tmp_path / name).write_bytes(content)
    manifest = Manifest(model="m", step=1, files={name: checksum(tmp_path / name) for name in CONTENT})
    sources = {name: str(tmp_path / name) for name in CONTENT}
    return UploadJob(
        address=f"s3://{bucket.name}/m", endpoint=s3_endpoint, manifest=manifest, sources=sources
    )


@pytest.fixture
def before_each_call(monkeypatch):
    """Sets a function that sees each of the upload's calls: its name and its parameters."""
    new_session = boto3.Session

    def install(watch):
        def watched():
            session = new_session()
            session.events.register(
                "before-parameter-build.s3", lambda model, params, **_: watch(model.name, params)
            )
            return session

        monkeypatch.setattr(boto3, "Session", watched)

    return install


def stored(bucket):
    return {entry.key.removeprefix("m/"): entry.get()["Body"].read() for entry in bucket.objects.all()}


def test_files_go_up_in_parts_and_the_manifest_last(job, bucket, before_each_call):
    calls = []
    before_each_call(lambda name, params: calls.append((name, params.get("Key"))))
    upload(job)

    found = stored(bucket)
    assert json.loads(found.pop("manifest.json"))["files"].keys() == CONTENT.keys()
    assert found == CONTENT
    assert calls.count(("UploadPart", "m/onnx/model.onnx")) == 3
    assert calls[-1] == ("PutObject", "m/manifest.json")
    assert upload(job).sent_bytes == 0


def test_a_broken_upload_resumes(job, bucket, before_each_call):
    def drop_the_last_part(name, params):
        if params.get("PartNumber") == 3:
            raise ConnectionClosedError(endpoint_url=job.endpoint)

    before_each_call(drop_the_last_part)
    with pytest.raises(TransientError):
        upload(job)
    assert list(stored(bucket)) == ["onnx/config #1.json"]

    before_each_call(lambda name, params: None)
    assert upload(job).sent_bytes == 1000
    assert stored(bucket)["onnx/model.onnx"] == CONTENT["onnx/model.onnx"]
    assert not list(bucket.multipart_uploads.all())


def test_wrong_parts_and_objects_of_an_earlier_try_are_sent_again(job, bucket):
    bucket.put_object(Key="m/onnx/config #1.json", Body=b"[]")
    bucket.Object("m/onnx/model.onnx").initiate_multipart_upload().Part(1).upload(Body=bytes(PART))

    assert upload(job).sent_bytes == sum(map(len, CONTENT.values()))
    assert CONTENT.items() <= stored(bucket).items()


def test_no_manifest_vouches_for_an_object_that_reads_back_wrongly(job, bucket, before_each_call):
    before_each_call(
        lambda name, params: name == "GetObject" and bucket.put_object(Key=params["Key"], Body=b"[]")
    )
    with pytest.raises(TransientError, match="doesn't read back"):
        upload(job)
    assert "manifest.json" not in stored(bucket)


def test_a_file_that_changed_on_the_disk_is_not_sent(job, bucket, tmp_path):
    (tmp_path / "onnx/config #1.json").write_bytes(b"[]")
    with pytest.raises(Mistake, match="has changed since it was exported"):
        upload(job)
    assert not stored(bucket)


def test_a_missing_bucket_and_missing_credentials_are_mistakes(job, monkeypatch):
    with pytest.raises(Mistake, match="that the bucket exists"):
        upload(job.model_copy(update={"address": "s3://no-such-bucket/m"}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(Mistake, match="under `secrets`"):
        upload(job)
