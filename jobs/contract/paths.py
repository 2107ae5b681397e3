"""Paths in records. They are absolute in memory and relative on the disk, so a run or a workdir can be moved.

A field that holds a path has the type `StoredPath`. In a record of format 2, its value starts with `@run/` or
`@workdir/` if it lies there. No other field is ever changed.

Some files hold absolute paths: records of format 1, `run.json`, and a training job's settings. Their own
paths show where the run was when they were written, so they are corrected on loading if it has moved since.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    GetCoreSchemaHandler,
    PlainSerializer,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationInfo,
    WrapSerializer,
)

from jobs.contract.errors import Mistake

M = TypeVar("M", bound=BaseModel)
_JSON: TypeAdapter[Any] = TypeAdapter(Any)
RUN, WORKDIR = "@run", "@workdir"
_MARKED = re.compile(r"@+(run|workdir)/")
"""A value that happens to start like a relative path is stored with one more `@`."""

_HASH = r"[0-9a-f]{12}"
_FILE_OF_A_RUN = re.compile(r"(/.+)/(?:run\.json|train/(?:ledger|mirrored)(?:/[^/]+){1,2})")
_RECORD_OF_A_TOKENIZER = re.compile(rf"(/.+/data)/tokenizers/{_HASH}/records/0\.json")

# The folders that absolute paths in records can name. A stage that is added later stores relative paths, and
# so needs no entry here.
_OUTPUT_OF_A_RUN = re.compile(
    r"(/.*?)/(?:checkpoints/step-\d{8}|train/ledger|train/steps-|(?:validate|controller)/\d{4}"
    rf"|(?:convert|rehearsals|jobs/[\w-]+)/{_HASH}|(?:evaluate|export)/[\w-]+-{_HASH})"
)
_SHARED_DATA = r"/data/(?:downloads|texts|tokenizers|tokens)/"


@dataclass
class _Conversion:
    """The pydantic context that makes the path types convert their values. Without it they are plain."""

    convert: Callable[[str], str]
    run_folder: str = ""
    """The value of the `RunFolder` field, once that has been validated."""


def _convert(value: Any, context: Any) -> Any:
    if not isinstance(context, _Conversion):
        return value
    if isinstance(value, dict):
        return {key: _convert(each, context) for key, each in value.items()}
    if isinstance(value, list):
        return [_convert(each, context) for each in value]
    return context.convert(value) if isinstance(value, str) else value


def _on_load(value: Any, info: ValidationInfo) -> Any:
    return _convert(value, info.context)


def _on_store(value: Any, info: SerializationInfo) -> Any:
    return _convert(value, info.context)


def _note_run_folder(folder: str, info: ValidationInfo) -> str:
    if isinstance(info.context, _Conversion):
        info.context.run_folder = folder
    return folder


StoredPath = Annotated[str, AfterValidator(_on_load), PlainSerializer(_on_store, return_type=str)]
"""A path on the cluster. It also serves as a list's item and as a dict's key."""
RunFolder = Annotated[StoredPath, AfterValidator(_note_run_folder)]
"""The run's own folder, in a file that keeps absolute paths. It shows whether the run has been moved."""
MayHoldPaths = Annotated[Any, AfterValidator(_on_load), PlainSerializer(_on_store)]
"""The value of a setting or an output, whose type isn't known.

Each string in it that names something in the workdir follows a move. All others come back as they were.
"""


@dataclass(frozen=True)
class PathField:
    """Marks one field of a plain dataclass as a `StoredPath`, where its own module can't import pydantic."""

    name: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return handler.generate_schema(
            Annotated[source, AfterValidator(self._converted), WrapSerializer(self._store)]
        )

    def _converted(self, value: Any, info: ValidationInfo | SerializationInfo) -> Any:
        return replace(value, **{self.name: _convert(getattr(value, self.name), info.context)})

    def _store(self, value: Any, serialize: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        return serialize(self._converted(value, info))


@dataclass(frozen=True)
class Roots:
    """The folders that the paths in one record are relative to."""

    workdir: str
    run: str
    """The folder of the workdir that holds the record. It is empty for the data that all runs share."""

    @classmethod
    def at(cls, top: str) -> "Roots":
        """The roots of the records below `top`, which is a folder directly in a workdir."""
        workdir, _, name = top.rpartition("/")
        return cls(workdir, "" if name == "data" else top)

    @classmethod
    def of(cls, path: str, workdir: str) -> "Roots | None":
        """The roots of a record at `path`, or None if it is outside the workdir."""
        if not (workdir and path.startswith(f"{workdir}/")):
            return None
        top, _, below = path.removeprefix(f"{workdir}/").partition("/")
        # These say where a run's inputs were when it last saw them, and that doesn't change with a move.
        return None if below.startswith("sources/") else cls.at(f"{workdir}/{top}")

    def relative(self, path: str) -> str:
        for marker, folder in ((RUN, self.run), (WORKDIR, self.workdir)):
            if folder and path.startswith(f"{folder}/"):
                return marker + path.removeprefix(folder)
        return f"@{path}" if _MARKED.match(path) else path

    def absolute(self, stored: str) -> str:
        for marker, folder in ((RUN, self.run), (WORKDIR, self.workdir)):
            if stored.startswith(f"{marker}/"):
                return folder + stored.removeprefix(marker)
        return stored[1:] if _MARKED.match(stored) else stored

    def moved_from(self, old: "Roots", path: str) -> str:
        """Return where a path that was absolute under the `old` roots is now.

        A user's own files have stayed.
        """
        if old.run and f"{path}/".startswith(f"{old.run}/"):
            return self.run + path.removeprefix(old.run)
        if re.match(re.escape(old.workdir) + _SHARED_DATA, path):
            return self.workdir + path.removeprefix(old.workdir)
        return path


def dump_relative(model: BaseModel, roots: Roots) -> str:
    """The model as JSON, with its paths made relative."""
    return model.model_dump_json(indent=1, context=_Conversion(roots.relative))


def load_relative(model_type: type[M], fields: Any, path: str, workdir: str) -> M:
    """Validate what was read from `path`, and make its relative paths absolute."""
    if (roots := _roots_for_reading(path, workdir)) is None:
        raise Mistake(f"{path} holds paths from its own workdir, and isn't in this one. Copy its run here.")
    return model_type.model_validate(fields, context=_Conversion(roots.absolute))


def load_absolute(model_type: type[M], fields: Any, path: str, workdir: str = "") -> M:
    """Validate what was read from `path`, and correct its absolute paths if it has been moved."""
    paths: list[str] = []

    def collect(each: str) -> str:
        paths.append(each)
        return each

    seen = _Conversion(collect)
    model = model_type.model_validate(fields, context=seen)
    if (roots := _roots_for_reading(path, workdir)) is None:
        return model
    old = Roots.at(seen.run_folder) if seen.run_folder else _roots_when_written(path, roots, paths)
    if old is None or old == roots:
        return model
    return model_type.model_validate(fields, context=_Conversion(lambda each: roots.moved_from(old, each)))


def load_settings(model_type: type[M], content: bytes, path: str) -> M:
    """The settings that a training job was given in the file at `path`, corrected if its run has moved.

    Raises `ValidationError` if they are damaged.
    """
    return load_absolute(model_type, _JSON.validate_json(content), path)


def _roots_for_reading(path: str, workdir: str) -> Roots | None:
    """A run may start from one in another workdir, so the files that it reads there are known by name."""
    found = _FILE_OF_A_RUN.fullmatch(path) or _RECORD_OF_A_TOKENIZER.fullmatch(path)
    return Roots.of(path, workdir) or (Roots.at(found[1]) if found else None)


def _roots_when_written(path: str, roots: Roots, paths: list[str]) -> Roots | None:
    """Infer where the record at `path` was written, judging by the first of its `paths` that is its
    own work.
    """
    if posixpath.basename(path) == "identity.json":
        # Its paths are those of the parent run.
        return None
    if roots.run:
        found = next(filter(None, map(_OUTPUT_OF_A_RUN.match, paths)), None)
        return Roots.at(found[1]) if found else None
    # The work's own folder is looked for, since the record may also name a user's files in another workdir.
    own = "/".join(path.removeprefix(roots.workdir).split("/")[:4])
    old = next((each.partition(own)[0] for each in paths if own in each), None)
    return None if old is None else Roots(old, "")
