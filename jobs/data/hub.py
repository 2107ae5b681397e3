"""Stream one job's part of a Hugging Face data set into a shard in the Pile's format."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import orjson
import zstandard

from jobs.contract import program
from jobs.contract.atomic import output_file
from jobs.contract.data import PILE_SUBSETS
from jobs.contract.errors import NO_NETWORK, Mistake, PretrainError, TransientError
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement
from jobs.contract.remote import TRANSIENT_STATUSES, scrub, split_hub
from jobs.contract.shards import HubRequest, Input, ShardFiles
from jobs.data.chat.records import CHAT_FIELDS, without_padding
from jobs.data.progress import ByteProgress
from jobs.data.rows import columns_for, missing_field, subset_of, url_fields

T = TypeVar("T")
_ROWS_AT_ONCE = 256
_NETWORK_ERRORS = {"TransportError", "ConnectionError", "TimeoutError", "ClientError", "OfflineModeIsEnabled"}


def stream_part(request: HubRequest) -> ShardFiles:
    """Fetch the part that this array element stands for."""
    (download,) = request.shards[Placement().element]
    part = int(download.source.name.partition(".")[0])
    target, progress, size = Path(download.path), ByteProgress(0), 0
    # A part may have thousands of files. Each is kept as it arrives, so that another try goes on from there.
    arrived, pieces = target.with_name(f".{target.name}.files"), []
    # Streaming keeps only locks there, and a node's home folder may not be writable.
    with tempfile.TemporaryDirectory() as cache:
        for number, file in enumerate(_explained(_files(request, part, cache), request.address)):
            pieces.append(piece := arrived / f"{number:05d}.zst")
            if piece.exists():
                continue
            with output_file(piece) as written:
                compressor = zstandard.ZstdCompressor(level=1, write_checksum=True).compressobj()
                for lines in _explained(_lines(request, file), request.address):
                    written.write(compressor.compress(lines))
                    progress.update(size := size + len(lines))
                written.write(compressor.flush())
    _join(pieces, target)
    shutil.rmtree(arrived, ignore_errors=True)
    return ShardFiles.measured([Input(path=download.path, label=download.source.location)])


def _join(pieces: list[Path], target: Path) -> None:
    with output_file(target) as joined:
        joined.write(b"" if pieces else zstandard.compress(b""))
        for piece in pieces:
            with piece.open("rb") as file:
                shutil.copyfileobj(file, joined)


def _files(request: HubRequest, part: int, cache: str) -> Iterator[Any]:
    """Each file of the part, as a data set of its own."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    (name, _, files), hub = split_hub(request.address), request.hub
    whole = datasets.load_dataset(
        name,
        hub.config or None,
        data_files={hub.split: files} if files else None,
        split=hub.split,
        revision=hub.revision,
        streaming=True,
        cache_dir=cache,
    )
    # Parts are whole files: sharing one would have each job download all of it.
    if part < (parts := min(hub.jobs, whole.num_shards)):
        own = whole.shard(parts, part)
        yield from (own.shard(own.num_shards, number) for number in range(own.num_shards))


def _lines(request: HubRequest, file: Any) -> Iterator[bytes]:
    field = request.text_field
    for table in file.with_format("arrow").iter(_ROWS_AT_ONCE):
        if request.format != "text":
            names = CHAT_FIELDS if request.format == "chat" else table.column_names
            yield b"".join(_record_line(row, names) for row in table.to_pylist())
            continue
        if not columns_for(table.column_names, [field]):
            raise Mistake(f"{request.address}: {missing_field(field, table.column_names)}.")
        fields = [field, *url_fields(request.url_field)]
        rows = table.select(columns_for(table.column_names, [*fields, request.subset_field]))
        yield b"".join(_line(row, fields, request.subset_field) for row in rows.to_pylist())


def _line(row: dict[str, Any], fields: list[str], subset_field: str) -> bytes:
    """Write a row as a JSON line with only the fields that are read later, under the same names."""
    record: dict[str, Any] = {}
    if subset := subset_of(row, subset_field):
        record = (
            {"meta": {"pile_set_name": subset}} if subset_field == PILE_SUBSETS else {subset_field: subset}
        )
    record |= {name: row[name] for name in columns_for(row, fields)}
    return orjson.dumps(record, _as_text, orjson.OPT_APPEND_NEWLINE)


def _as_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _record_line(row: dict[str, Any], names: Sequence[str]) -> bytes:
    return orjson.dumps(
        without_padding({name: row.get(name) for name in names}), str, orjson.OPT_APPEND_NEWLINE
    )


def _explained(lines: Iterator[T], address: str) -> Iterator[T]:
    try:
        yield from lines
    except (PretrainError, MemoryError):
        raise
    except Exception as error:
        text = f"{address}: {scrub(str(error).strip()) or type(error).__name__}"
        if _is_transient(error):
            raise TransientError(f"{text}\n{NO_NETWORK}", Cause.NETWORK) from None
        raise Mistake(
            f"{text}\nCheck data.source and data.hub; a gated data set needs HF_TOKEN in `secrets`."
        ) from None


def _is_transient(error: BaseException | None) -> bool:
    """Judge an error by its classes' names, since `datasets` uses several HTTP libraries and wraps their
    errors.
    """
    while error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in TRANSIENT_STATUSES or _NETWORK_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
            return True
        error = error.__cause__ or error.__context__
    return False


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    program.main(HubRequest, stream_part)
