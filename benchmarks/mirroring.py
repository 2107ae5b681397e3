"""Times a checkpoint's way to its mirror and back, beside boto3's own parallel upload and download.

    python -m benchmarks.mirroring ENDPOINT [--files 64] [--mib 16]

ENDPOINT is a store such as MinIO, in which it makes a bucket and removes it. The keys are AWS's variables.
"""

import argparse
import contextlib
import io
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig, create_transfer_manager

from jobs.contract.buckets import store_client
from jobs.contract.mirror import SETTINGS, Course, Mirror, MirrorJob, RestoreJob
from jobs.contract.train import Checkpoint, Milestones
from jobs.model.mirror import send
from jobs.model.restore import restore
from jobs.train.checkpoints import store
from tasks.recipes.files import load_recipe

_ROUNDS = 3


def _checkpoint(folder: Path, files: int, mib: int) -> Checkpoint:
    (written := store.unfinished_folder(str(folder))).mkdir()
    for number in range(files):
        (written / f"__{number}_0.distcp").write_bytes(os.urandom(mib << 20))
    sums = {path.name: store.checksum(path) for path in written.iterdir()}
    return store.commit(written, Checkpoint(path="", id="", step=1, files=sums))


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        call()
    return time.perf_counter() - began


def _by_boto3(client: Any, bucket: str, paths: list[Path], back: Path) -> None:
    with create_transfer_manager(client, TransferConfig()) as manager:
        for future in [manager.upload(str(path), bucket, f"peer/{path.name}") for path in paths]:
            future.result()
        for future in [manager.download(bucket, f"peer/{p.name}", str(back / p.name)) for p in paths]:
            future.result()


def _round(endpoint: str, checkpoint: Checkpoint) -> dict[str, float]:
    client, bucket = store_client(endpoint), f"benchmark-{uuid.uuid4().hex[:8]}"
    client.create_bucket(Bucket=bucket)
    paths, place = (
        sorted(Path(checkpoint.path).iterdir()),
        {"address": f"s3://{bucket}/run", "endpoint": endpoint},
    )
    course = Course(recipe=load_recipe("tiny"), max_time=0, skips={})
    rest = {
        "name": "run",
        "token": "",
        "identity": {},
        "keep": 2,
        "milestones": Milestones(),
        "course": course,
    }
    job = MirrorJob.model_validate(
        place | rest | {"checkpoint": checkpoint, "sources": {SETTINGS: str(paths[-1])}}
    )
    with tempfile.TemporaryDirectory() as back:
        times = {"boto3": _seconds(lambda: _by_boto3(client, bucket, paths, Path(back)))}
        times |= {name: _seconds(lambda: send(job)) for name in ("mirror, read back", "the same again")}
        [manifest] = Mirror(client, job.address).manifests()
        times["restore"] = _seconds(
            lambda: restore(RestoreJob(**place, manifest=manifest, run_dir=back, workdir=back))
        )
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket):
        for each in page.get("Contents", []):
            client.delete_object(Bucket=bucket, Key=each["Key"])
    client.delete_bucket(Bucket=bucket)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("endpoint")
    parser.add_argument("--files", type=int, default=64)
    parser.add_argument("--mib", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = _checkpoint(Path(folder), options.files, options.mib)
        rounds = [_round(options.endpoint, checkpoint) for _ in range(_ROUNDS)]
    for name in rounds[0]:
        seconds = statistics.median(each[name] for each in rounds)
        ratio = statistics.median(each[name] / each["boto3"] for each in rounds)
        print(f"{name:<18} {seconds:6.1f} s  {ratio:5.2f} times boto3's upload and download")


if __name__ == "__main__":
    main()
