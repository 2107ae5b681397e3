"""Unpack a shard's archives. Reading one to its end checks its length and any checksum."""

import io
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.contract.shards import ExtractRequest, Input, ShardFiles
from jobs.data.archives import CHUNK, Damaged, Member, members, open_file
from jobs.data.documents import total_size
from jobs.data.input_checks import inputs_unchanged
from jobs.data.origins import hashed
from jobs.data.progress import ByteProgress
from jobs.data.unsupported import PACKING

_PACKING = re.compile(PACKING, re.IGNORECASE)


class _Extraction:
    def __init__(self, request: ExtractRequest, element: int) -> None:
        self._request = request
        self._element = element
        self._progress = ByteProgress(total_size(request.shards[element]))
        self._read = 0
        self._written = 0
        self._lines = 0
        self._count = 0

    def unpack(self, file: Input) -> list[Input]:
        made: list[Input] = []
        self._lines = 0
        with (
            inputs_unchanged([file]) as check,
            open_file(file.path) as stream,
            ThreadPoolExecutor(1) as thread,
        ):
            archive = thread.submit(hashed, file)
            try:
                # A tar archive may hold millions of files, and is as quick to read as they would be.
                for member in members(stream, file.label, tars=False):
                    made.append(self._write(member, stream, check) if member.unpacked else file)
            except Damaged as damage:
                if not self._request.max_bad_records:
                    raise Mistake(
                        f"{file.label}, line {self._lines + 1}: {damage}.\nFetch the file again, "
                        "or raise data.max_bad_records to take what comes before that.",
                        Cause.BAD_RECORD,
                    ) from damage
                # Tokenizing reads the archive itself as far as it goes, and counts the damage.
                for extracted in made:
                    Path(extracted.path).unlink()
                made = [file]
        self._read += total_size([file])
        return [each.model_copy(update={"archive": archive.result()}) for each in made]

    def _write(self, member: Member, archive: io.BufferedReader, check: Callable[[], None]) -> Input:
        # Only the last part of a member's name is used, so that none can lead out of the folder.
        name = re.sub(r"[^\w.-]", "_", _PACKING.sub("", member.label.rpartition("/")[2]))[-60:]
        path = Path(self._request.folder, f"{self._element:05d}-{self._count}-{name}")
        self._count += 1
        self._lines = 0
        with output_file(path) as output:
            while chunk := member.stream.read1(CHUNK):
                output.write(chunk)
                self._lines += chunk.count(b"\n")
                self._written += len(chunk)
                self._progress.update(self._read + archive.raw.tell(), self._written)
            check()
        return Input(path=str(path), label=member.label)


def extract_shard(request: ExtractRequest) -> ShardFiles:
    """Unpack the shard that this array element stands for. A file that is no archive stays where it is."""
    element = Placement().element
    extraction = _Extraction(request, element)
    return ShardFiles.measured([made for file in request.shards[element] for made in extraction.unpack(file)])


if __name__ == "__main__":
    program.main(ExtractRequest, extract_shard)
