"""From `data.source` to files, and from files to shards."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from jobs.contract.data import PILE_SUBSETS, DataSettings, expand_ranges, parse_shards
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.records import Record
from jobs.contract.remote import HUB_DATASETS, split_hub
from jobs.contract.shards import ANY_NAME, SourceFile
from jobs.contract.suggest import did_you_mean
from tasks.data import remote
from tasks.data.paths import find_files, missing
from tasks.lineage.past import data_rules
from tasks.runtime.job_variables import environment
from tasks.runtime.run import Run

SAMPLE, SYNTHETIC, PILE = "sample", "synthetic", "pile"
_SAMPLE_SHARDS = 2
_PILE_SHARDS = 30
_MOST_LONE_FILES = 32
_GROUP_BYTES = 256_000_000


class Listing(Record):
    """The source's files, as they were last seen."""

    files: list[SourceFile]

    @property
    def has_unseen_files(self) -> bool:
        """Some of them couldn't be seen from the flow's machine."""
        return any(file.size is None and not file.version for file in self.files)


@dataclass(frozen=True)
class Shard:
    """What one array element works on."""

    files: list[SourceFile]
    tokenized: bool = False
    """Its files are a `.bin` and an `.idx`."""

    @cached_property
    def key(self) -> str:
        """The same for any two shards of the same files."""
        return fingerprint(self.files)


def shard_names(shards: Sequence[Shard]) -> list[str]:
    """Each by its first file, with as many of the folders as it takes to tell it from the others."""
    paths = [shard.files[0].location.rstrip("/").split("/") for shard in shards]
    names, left = [""] * len(paths), list(range(len(paths)))
    for depth in range(1, max(map(len, paths), default=0) + 1):
        for number in left:
            names[number] = "/".join(paths[number][-depth:])
        taken = Counter(names)
        left = [number for number in left if taken[names[number]] > 1]
    # Addresses may differ only in their queries.
    for number in left:
        names[number] += f" (shard {number})"
    more = (0 if shard.tokenized else len(shard.files) - 1 for shard in shards)
    return [name + f" and {count} more" * bool(count) for name, count in zip(names, more, strict=True)]


def is_local(location: str) -> bool:
    return "://" not in location


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def kind_of(data: DataSettings) -> str:
    """`sample`, `synthetic`, `pile`, `hub` or `files`, which a mixture counts as."""
    if data.corpora:
        return "files"
    names = _as_list(data.source)
    for name in names:
        kind = name if name in (SAMPLE, SYNTHETIC, PILE) else "hub" if name.startswith(HUB_DATASETS) else ""
        if kind and len(names) > 1:
            raise Mistake(f"data.source: {name} can't be combined with other sources.")
        if kind:
            return kind
    return "files"


def _as_list(source: str | list[str]) -> list[str]:
    return [source] if isinstance(source, str) else source


def addresses(data: DataSettings) -> list[str]:
    """The paths and addresses that the source names, with their secrets still in them."""
    if kind_of(data) == PILE:
        base, mark, query = data.mirror.partition("?")
        numbers = _chosen(data.shards, _PILE_SHARDS, "the Pile")
        return [f"{base.rstrip('/')}/{number:02d}.jsonl.zst{mark}{query}" for number in numbers]
    return [
        each.removeprefix("file://") for pattern in _as_list(data.source) for each in expand_ranges(pattern)
    ]


def _chosen(shards: str, count: int, what: str) -> list[int]:
    numbers = parse_shards(shards) if shards else list(range(count))
    if numbers[-1] >= count:
        raise Mistake(f"data.shards asks for shard {numbers[-1]}, and {what} has only 0-{count - 1}.")
    return numbers


def whole_addresses(run: Run, data: DataSettings) -> dict[str, tuple[str, str]]:
    """Return each address with a query or a login, with its entry in the job's secret.

    Files may share one.
    """
    variables, shared = environment(run), dict[str, str]()
    found = {}
    for address in filter(is_web, addresses(data)):
        file, whole = remote.unseen(address), remote.fill_in(address, variables)
        if whole != file.location:
            general = whole.replace(f"/{file.name}", f"/{ANY_NAME}")
            fits = shared.setdefault(file.pattern, general) == general
            place = file.location + file.key
            found[place] = (file.pattern, general) if fits else (place, whole)
    return found


def hub_revision(data: DataSettings) -> str:
    return split_hub(_as_list(data.source)[0])[1] or data.hub.revision


def list_source(run: Run, data: DataSettings) -> Listing:
    """Find the source's files. A dry run asks no disk or server, and takes each name for one file."""
    kind, names = kind_of(data), addresses(data)
    if kind == SAMPLE:
        parts = (f"{SAMPLE}://{SAMPLE}/{number:02d}.jsonl.zst" for number in range(_SAMPLE_SHARDS))
        return Listing(files=[SourceFile(location=part, size=400_000, version="1") for part in parts])
    if kind != "hub":
        _refuse_unknown_schemes(names)
    return _listing_as_named(run, data, names) if run.dry else _listing_as_found(run, data, names)


def _refuse_unknown_schemes(names: list[str]) -> None:
    for name in names:
        if not (is_local(name) or is_web(name) or name.startswith("s3://")):
            raise Mistake(
                f"data.source: {urlsplit(name).scheme}:// isn't known here. "
                f"Use a path, https://, s3:// or {HUB_DATASETS}."
            )


def _listing_as_named(run: Run, data: DataSettings, names: list[str]) -> Listing:
    if kind_of(data) == "hub":
        return _hub_listing(run, data, names[0], version="")
    files = (
        SourceFile(location=run.cluster.locate(name)) if is_local(name) else remote.unseen(name)
        for name in names
    )
    return Listing(files=_without_repeats(files))


def _listing_as_found(run: Run, data: DataSettings, names: list[str]) -> Listing:
    if kind_of(data) == "hub":
        version = remote.probe_hub(names[0], hub_revision(data), environment(run)).version
        return _hub_listing(run, data, names[0], version)
    files = _without_repeats(_list_files(run, names))
    if kind_of(data) != PILE and data.shards:
        units = _units(files)
        files = [
            file for number in _chosen(data.shards, len(units), "the source") for file in units[number].files
        ]
    return Listing(files=files)


def _without_repeats(files: Iterable[SourceFile]) -> list[SourceFile]:
    return list({file.location + file.key: file for file in files}.values())


def _hub_listing(run: Run, data: DataSettings, address: str, version: str) -> Listing:
    """`version` is the data set's commit, or empty if the hub hasn't told it."""
    numbers = _chosen(data.shards, data.hub.jobs, "data.hub.jobs")
    # Each job's part is a file of its own, and all that decides its content is in its key.
    read = data.text_field if data.format == "text" else "(whole chats)" if data_rules(run) else "(chats)"
    read += f"/{data.subset_field}" * (data.subset_field != PILE_SUBSETS)
    read += f"/with {data.needed_url_field}" * bool(data.needed_url_field)
    key = f"{data.hub.config}/{data.hub.split}/{data.hub.jobs}/{version or hub_revision(data)}/{read}"
    parts = (f"{address.rstrip('/')}/{number:05d}.jsonl.zst" for number in numbers)
    return Listing(files=[SourceFile(location=part, key=key, version=version) for part in parts])


def _list_files(run: Run, names: list[str]) -> Iterator[SourceFile]:
    web, s3 = list(filter(is_web, names)), [name for name in names if name.startswith("s3://")]
    seen: dict[str, list[SourceFile]] = {}
    if web:
        seen |= {
            name: [file] for name, file in zip(web, remote.probe_web(web, environment(run)), strict=True)
        }
    if s3:
        seen |= dict(zip(s3, remote.list_s3(s3, environment(run)), strict=True))
    seen |= _list_local(run, list(filter(is_local, names)))
    for name in names:
        yield from seen.get(name) or [remote.unseen(name)]


def _list_local(run: Run, names: list[str]) -> dict[str, list[SourceFile]]:
    paths = {name: run.cluster.locate(name) for name in names}
    if not names:
        return {}
    found = find_files(run.files, list(paths.values()), run.cluster.workdir)
    return {name: found.get(path) or _without_files(run, name, path in found) for name, path in paths.items()}


def _without_files(run: Run, name: str, exists: bool) -> list[SourceFile]:
    """A name that stands for no file may be a list of several."""
    if "," in name:
        listed = _list_local(run, [part.strip() for part in name.split(",") if part.strip()])
        return [file for files in listed.values() for file in files]
    if name.isalpha() and (suggestion := did_you_mean(name, [SAMPLE, SYNTHETIC, PILE])):
        raise Mistake(f'data.source: "{name}" is no source or file.{suggestion}', Cause.MISSING_INPUT)
    path = run.cluster.locate(name)
    problem = f"{path} holds no data files." if exists else missing(run.files, path)
    raise Mistake(f"data.source: {problem}", Cause.MISSING_INPUT)


def _units(files: list[SourceFile]) -> list[Shard]:
    by_location = {file.location: file for file in files}
    units = []
    for file in files:
        stem, ending = file.location[:-4], file.location[-4:]
        if ending == ".bin" and f"{stem}.idx" in by_location:
            units.append(Shard([file, by_location[f"{stem}.idx"]], tokenized=True))
        elif ending != ".idx":
            units.append(Shard([file]))
        elif f"{stem}.bin" not in by_location:
            raise Mistake(f"data.source: {file.location} has no .bin beside it.")
    return units


def divide(listing: Listing) -> list[Shard]:
    """A shard for each file. Among many, small neighbours share one, as a job costs more than they do."""
    units = _units(listing.files)
    if len(units) <= _MOST_LONE_FILES:
        return units
    shards: list[Shard] = []
    room = 0
    for unit in units:
        size = unit.files[0].size
        size = _GROUP_BYTES + 1 if size is None or unit.tokenized else size
        if shards and size <= room:
            shards[-1].files.extend(unit.files)
        else:
            shards.append(unit)
            room = _GROUP_BYTES
        room -= size
    return shards
