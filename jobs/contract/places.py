"""Paths as records store them: from the run's folder or the workdir, so that either can be moved.

In memory every path is absolute. A record that holds absolute paths shows by those of its own work where it
was written, and is read as if they were relative to that.
"""

import json
import re
from dataclasses import dataclass

RUN, WORKDIR = "@run", "@workdir"
_HASH = r"[0-9a-f]{12}"
_PORTABLE = re.compile(
    r"[^/]+/(?!sources/|jobs/[^/]+/\w+/output-)(.+/)?"
    r"(records/\d+\.json|(ledger|controller/\d+)/\d+(\.outcome)?\.json|(live|aside)/[\w-]+\.json"
    r"|ledger/\d+-\w+/(released|successor\.json|identity\.json)|mirrored/identity\.json|(result|health)\.json)"
)
_NAMES_ITS_RUN = re.compile(r"[^/]+/(run|train/(ledger/\d+-\w+|mirrored)/settings)\.json")
"""People and jobs read these as they are, so they keep absolute paths."""
_ITS_RUN = re.compile(rb'"(?:run_dir|folder)": ?"((?:[^"\\]|\\.)+)"')
_BEFORE = r'"(/(?:[^"\\]|\\.)*?)/'
_IN_A_RUN = re.compile(
    (
        rf"{_BEFORE}(?:checkpoints/step-\d{{8}}|train/ledger|train/steps-|(?:validate|controller)/\d{{4}}"
        rf"|(?:convert|rehearsals|jobs/[\w-]+)/{_HASH}|(?:evaluate|export)/[\w-]+-{_HASH})"
    ).encode()
)
_DATA = "/data/(?:downloads|texts|tokenizers|tokens)/"
_FORMAT = re.compile(rb'\A(\{\s*"format": ?)([12])\b')


@dataclass(frozen=True)
class Places:
    workdir: str

    def stored(self, path: str, content: bytes) -> bytes:
        """What to write there. It has format 2 if that changes it, so that no older release reads it."""
        if not _PORTABLE.fullmatch(inside := self._inside(path)):
            return content
        relative = content
        for marker, folder in self._folders(inside).items():
            relative = relative.replace(_start(folder), _start(marker))
        return content if relative == content else _FORMAT.sub(rb"\g<1>2", relative)

    def loaded(self, path: str, content: bytes) -> bytes:
        inside = self._inside(path)
        if _NAMES_ITS_RUN.fullmatch(inside):
            return self._from_run(_ITS_RUN.search(content), inside, content)
        if not _PORTABLE.fullmatch(inside):
            return content
        absolute = content
        for marker, folder in self._folders(inside).items():
            absolute = absolute.replace(_start(marker), _start(folder))
        if absolute != content:
            return _FORMAT.sub(rb"\g<1>1", absolute)
        if inside.startswith("data/"):
            # Its own hash, since it may also name a user's files in another workdir.
            own = re.search((_BEFORE[:-1] + _DATA + re.escape(inside.split("/")[2])).encode(), content)
            return self._from_workdir(own[1], content) if own else content
        # An identity's only path is its parent's.
        return (
            content
            if inside.endswith("identity.json")
            else self._from_run(_IN_A_RUN.search(content), inside, content)
        )

    def _inside(self, path: str) -> str:
        return path.removeprefix(f"{self.workdir}/") if path.startswith(f"{self.workdir}/") else ""

    def _folders(self, inside: str) -> dict[str, str]:
        top = inside.partition("/")[0]
        return ({} if top == "data" else {RUN: f"{self.workdir}/{top}"}) | {WORKDIR: self.workdir}

    def _from_run(self, found: re.Match[bytes] | None, inside: str, content: bytes) -> bytes:
        if not found or found[1] == (now := _escaped(f"{self.workdir}/{inside.partition('/')[0]}")):
            return content
        moved = re.sub(b'"' + re.escape(found[1]) + b'(?=[/"])', lambda _: b'"' + now, content)
        return self._from_workdir(found[1].rpartition(b"/")[0], moved)

    def _from_workdir(self, old: bytes, content: bytes) -> bytes:
        now = b'"' + _escaped(self.workdir)
        return re.sub(b'"' + re.escape(old) + f"(?={_DATA})".encode(), lambda _: now, content)


def _escaped(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="surrogateescape")


def _start(folder: str) -> bytes:
    return b'"' + _escaped(folder) + b"/"
