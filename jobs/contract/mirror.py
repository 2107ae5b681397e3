"""A run's mirror in a bucket, as both the flow and its jobs see it.

NAME/writer.json                          who may write, and a sign of its life
NAME/step-00000100-<id>/manifest.json     written last; only this means whole
                        checkpoint/  training/settings.json  data/tokenizers/<hash>/
"""

import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from pydantic import BaseModel

from jobs.contract.buckets import explained_s3
from jobs.contract.data import Corpus
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.model import MANIFEST, Manifest
from jobs.contract.recipe import Recipe
from jobs.contract.records import Record
from jobs.contract.remote import split_s3
from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, Milestones

CHECKPOINT, SETTINGS = "checkpoint/", "training/settings.json"
MIRRORED = "train/mirrored"
"""Stands for the folder of an earlier job, in a run that has come from its mirror."""
_WRITER = "writer.json"


class MirrorManifest(Manifest):
    id: str
    """The checkpoint's."""
    identity: dict[str, Any]

    @property
    def folder(self) -> str:
        return f"step-{self.step:08d}-{self.id}"


class Writer(Record):
    token: str
    where: str
    """For people."""
    beat: float


class MirrorPlace(BaseModel):
    address: str
    endpoint: str = ""


class Course(BaseModel):
    """Where a run is going now. Checkpoints of the same step may lie on it or off it."""

    recipe: Recipe
    max_time: float
    skips: dict[int, int]

    def has(self, checkpoint: Checkpoint) -> bool:
        return not (
            checkpoint.is_cooled_for_another_end(self.recipe, self.max_time) or checkpoint.lacks(self.skips)
        )


class MirrorJob(MirrorPlace):
    name: str
    token: str
    checkpoint: Checkpoint
    identity: dict[str, Any]
    sources: dict[str, str]
    """What else is needed to resume, by its name in the mirror."""
    corpus: Corpus
    """Without its shards. It tells whether the tokenizer is whole."""
    keep: int
    milestones: Milestones
    course: Course


class RestoreJob(MirrorPlace):
    manifest: MirrorManifest
    run_dir: str
    workdir: str


class Mirrored(Record):
    ids: list[str] = []
    """Of the checkpoints that the mirror holds."""


@dataclass(frozen=True)
class Mirror:
    client: Any
    address: str

    def explained(self) -> AbstractContextManager[None]:
        return explained_s3(self.address, "train.mirror")

    def at(self, name: str) -> dict[str, str]:
        bucket, prefix = split_s3(self.address)
        return {"Bucket": bucket, "Key": f"{prefix}/{name}"}

    def folders(self) -> list[str]:
        """Whole or not, oldest first."""
        top = self.at("")
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=top["Bucket"], Prefix=top["Key"], Delimiter="/"
        )
        names = (
            each["Prefix"][len(top["Key"]) : -1] for page in pages for each in page.get("CommonPrefixes", [])
        )
        return sorted(name for name in names if re.fullmatch(r"step-\d+-\w+", name))

    def manifests(self) -> list[MirrorManifest]:
        """Return the manifests of the mirrored checkpoints, oldest first."""
        found = (self._get(f"{folder}/{MANIFEST}") for folder in self.folders())
        return list(
            filter(
                None, (MirrorManifest.if_whole(each["Body"].read(), self.address) for each in found if each)
            )
        )

    def whole(self, manifests: list[MirrorManifest]) -> list[str]:
        """The ids of those whose objects are all there, with their sizes."""
        top = self.at("")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=top["Bucket"], Prefix=top["Key"])
        sizes = {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", [])}
        return [
            each.id
            for each in manifests
            if all(
                sizes.get(f"{top['Key']}{each.folder}/{name}") == file.size
                for name, file in each.files.items()
            )
        ]

    def checkpoints(self, manifests: list[MirrorManifest]) -> dict[str, Checkpoint]:
        """Their records by id, without any that has rotted."""
        found = {each.id: self._get(f"{each.folder}/{CHECKPOINT}{CHECKPOINT_RECORD}") for each in manifests}
        records = (Checkpoint.found_in(self.address, each["Body"].read()) for each in found.values() if each)
        return {each.id: each for each in records if each}

    def remove(self, folder: str) -> None:
        """The manifest first, so that what is left passes for nothing."""
        self.client.delete_object(**self.at(f"{folder}/{MANIFEST}"))
        top = self.at(f"{folder}/")
        for page in self.client.get_paginator("list_objects_v2").paginate(
            Bucket=top["Bucket"], Prefix=top["Key"]
        ):
            for each in page.get("Contents", []):
                self.client.delete_object(Bucket=top["Bucket"], Key=each["Key"])
        self._abort_uploads(folder)

    def _abort_uploads(self, folder: str) -> None:
        """Their parts are billed until then. Listing them takes a right that the mirror can do without."""
        top = self.at(f"{folder}/")
        with suppress(self.client.exceptions.ClientError):
            for each in self.client.list_multipart_uploads(Bucket=top["Bucket"], Prefix=top["Key"]).get(
                "Uploads", []
            ):
                self.client.abort_multipart_upload(
                    Bucket=top["Bucket"], Key=each["Key"], UploadId=each["UploadId"]
                )

    def writer(self) -> tuple[Writer | None, float]:
        """Return the mirror's writer, and the seconds since its last heartbeat by the store's own clock."""
        if (found := self._get(_WRITER)) is None:
            return None, 0
        now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
        return Writer.if_whole(found["Body"].read(), self.address), (
            now - found["LastModified"]
        ).total_seconds()

    def set_writer(self, writer: Writer | None) -> None:
        if writer:
            self.client.put_object(**self.at(_WRITER), Body=writer.encode())
        else:
            self.client.delete_object(**self.at(_WRITER))

    def require_writer(self, token: str) -> None:
        if (writer := self.writer()[0]) and writer.token != token:
            raise Mistake(
                f"train.mirror: {self.address} is being written by {writer.where}.", Cause.MIRROR_TAKEN
            )

    def _get(self, name: str) -> Any:
        try:
            return self.client.get_object(**self.at(name))
        except self.client.exceptions.NoSuchKey:
            return None
