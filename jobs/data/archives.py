"""Open files by what they hold, whatever they are called: archives give their members, in bounded memory."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import IO, Any

import zstandard

from jobs.data.unsupported import HEAD_BYTES, refuse_zipped_formats

CHUNK = 1 << 20
_ZSTD = b"\x28\xb5\x2f\xfd"
_SKIPPABLE = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_LONGEST_WINDOW = 1 << 31
_DEEPEST = 4
_NOT_DATA = re.compile(r"(^|/)(__MACOSX/|[.][^./]|(readme|licen[cs]e)([.](md|txt|rst))?$)", re.IGNORECASE)
_DAMAGE = (
    zstandard.ZstdError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    tarfile.TarError,
)
_TAR = re.compile(rb".{257}ustar(\0|  \0)", re.DOTALL)
_BAD_TAR = "the tar archive is cut short or damaged"

Chunks = Generator[bytes, None, None]


class Damaged(Exception):
    """The rest of a file can't be read. The message continues a sentence that names the file."""


@dataclass(frozen=True)
class Member:
    label: str
    stream: io.BufferedReader
    unpacked: bool
    """It came out of an archive, so it can be read only once and in order."""


def members(stream: io.BufferedReader, label: str, depth: int = 0, tars: bool = True) -> Iterator[Member]:
    """Each is valid until the next is asked for. Without `tars`, a tar archive is one member."""
    head = stream.peek(tarfile.BLOCKSIZE)[: tarfile.BLOCKSIZE]
    if depth > _DEEPEST:
        raise Damaged(f"it has archives nested more than {_DEEPEST} deep")
    # First, since a tar archive begins with its first file's name, whatever that is.
    if _TAR.match(head):
        yield from _tar_members(stream, label, depth) if tars else [Member(label, stream, depth > 0)]
    elif head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        yield from _zip_members(stream, label, depth, tars)
    elif decompress := _decompressor(head):
        with as_stream(_ahead(_explained(decompress(stream)))) as inner:
            yield from members(inner, label, depth + 1, tars)
    else:
        yield Member(label, stream, unpacked=depth > 0)


def _decompressor(head: bytes) -> Callable[[io.BufferedReader], Chunks] | None:
    if head.startswith(_ZSTD) or _SKIPPABLE.match(head):
        return _unzstd
    if head.startswith(b"\x1f\x8b"):
        return lambda stream: _chunks(gzip.GzipFile(fileobj=stream))
    if re.match(rb"BZh[1-9]1AY&SY", head):
        return lambda stream: _chunks(bz2.BZ2File(stream))
    if head.startswith(b"\xfd7zXZ\x00"):
        return lambda stream: _chunks(lzma.LZMAFile(stream))
    return None


def _zip_members(stream: io.BufferedReader, label: str, depth: int, tars: bool) -> Iterator[Member]:
    if not stream.seekable():
        raise Damaged("it has a zip file inside another archive, which must be unpacked first")
    try:
        with zipfile.ZipFile(stream) as archive:
            refuse_zipped_formats(archive.namelist(), label)
            for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
                if entry.is_dir() or _NOT_DATA.search(entry.filename):
                    continue
                with as_stream(_ahead(_explained(_chunks(archive.open(entry))))) as inner:
                    yield from members(inner, f"{label}/{entry.filename}", depth + 1, tars)
    except zipfile.BadZipFile as error:
        raise Damaged("the zip file is cut short or damaged") from error
    except RuntimeError as error:
        raise Damaged(f"the zip file needs a password or another program ({error})") from error


class _CheckedEntry(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise Damaged(_BAD_TAR) from error


def _tar_members(stream: io.BufferedReader, label: str, depth: int) -> Iterator[Member]:
    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_CheckedEntry, errors="replace") as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # There may be millions.
                if entry.isfile() and not _NOT_DATA.search(entry.name):
                    with as_stream(_explained(_chunks(archive.extractfile(entry)))) as inner:
                        yield from members(inner, f"{label}/{entry.name.removeprefix('./')}", depth + 1)
            # Reading on also checks a compressed archive's checksum.
            while rest := archive.fileobj.read(CHUNK):
                if rest.strip(b"\0"):
                    raise Damaged("something follows the end of the tar archive")
    except tarfile.TarError as error:
        raise Damaged(_BAD_TAR) from error


def _chunks(file: Any) -> Chunks:
    # read1 hands over what came before a cut, so that the cut is reported at its own line.
    with file:
        while chunk := file.read1(CHUNK):
            yield chunk


def _explained(chunks: Chunks) -> Chunks:
    try:
        yield from chunks
    except EOFError as error:
        raise Damaged("the archive is cut short") from error
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise Damaged(f"the archive is damaged ({error})") from error


def _ahead(chunks: Chunks) -> Chunks:
    """Decompress on another core while the last chunks are being parsed."""
    with closing(chunks), ThreadPoolExecutor(1) as thread:
        coming = [thread.submit(next, chunks, b"") for _ in range(3)]
        while chunk := coming.pop(0).result():
            coming.append(thread.submit(next, chunks, b""))
            yield chunk


def _unzstd(stream: IO[bytes]) -> Chunks:
    frames = _Frames(stream)
    decompressor = zstandard.ZstdDecompressor(max_window_size=_LONGEST_WINDOW)
    with decompressor.stream_reader(frames, read_across_frames=True) as reader:  # type: ignore[arg-type]
        while chunk := reader.read(CHUNK):
            yield chunk
    if frames.cut:
        raise EOFError


class _Frames:
    """Passes zstd data on block by block, to notice a cut: zstandard takes one for the end."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._pieces = self._walk()
        self.cut = False

    def read(self, size: int) -> bytes:
        try:
            return next(self._pieces, b"")
        except EOFError:
            self.cut = True
            return b""

    def _take(self, size: int) -> bytes:
        if len(piece := self._stream.read(size)) < size:
            raise EOFError
        return piece

    def _walk(self) -> Iterator[bytes]:
        while first := self._stream.read(1):
            magic = first + self._take(3)
            if _SKIPPABLE.match(magic):
                size = int.from_bytes(self._take(4), "little")
                for done in range(0, size, CHUNK):
                    self._take(min(CHUNK, size - done))
            elif magic == _ZSTD:
                yield from self._frame()
            else:
                raise zstandard.ZstdError("something other than a frame follows a frame")

    def _frame(self) -> Iterator[bytes]:
        header = _ZSTD + self._take(1)
        yield header + self._take(zstandard.frame_header_size(header) - len(header))
        last = False
        while not last:
            # RFC 8878, 3.1.1.2: a bit for the last block, two for its type, and its size. Type 1 is one byte.
            start = self._take(3)
            bits = int.from_bytes(start, "little")
            last = bool(bits & 1)
            yield start + self._take(1 if bits >> 1 & 3 == 1 else bits >> 3)
        has_checksum = header[4] & 4
        if has_checksum:
            yield self._take(4)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size

    def close(self) -> None:
        self._chunks.close()
        super().close()


def as_stream(chunks: Chunks) -> io.BufferedReader:
    """A file that holds the chunks, none of which may be empty."""
    return io.BufferedReader(_ChunkReader(_with_whole_head(chunks)), CHUNK)


def _with_whole_head(chunks: Chunks) -> Chunks:
    """`peek` sees only the first chunk, which for an archive of many small frames is too little to judge."""
    head = bytearray()
    with closing(chunks):
        try:
            while len(head) < HEAD_BYTES and (chunk := next(chunks, b"")):
                head += chunk
        except Damaged:
            if head:
                yield bytes(head)
            raise
        if head:
            yield bytes(head)
        yield from chunks


def open_file(path: str) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(path), CHUNK)
