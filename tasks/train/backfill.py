"""The steps that a flow missed, since it reads only the end of a long log as it attaches."""

from collections.abc import Callable, Iterator

from blocks.cluster import Files
from blocks.job_logs import job_files
from jobs.contract.events import Event

_SAMPLES, _SAMPLE_BYTES = 200, 4096


def sampled_events(files: Files, folder: str, translate: Callable[[str], Event | None]) -> Iterator[Event]:
    """From evenly spread pieces of the job's logs, shared out by their sizes."""
    listing = files.list(folder)
    sizes = {name: listing[name].size for name in job_files(listing, "log").get(0, [])}
    stride = max(_SAMPLE_BYTES, sum(sizes.values()) // _SAMPLES)
    for name, size in sizes.items():
        for offset in range(0, size, stride) if size >= stride else ():
            piece = files.read(f"{folder}/{name}", offset, _SAMPLE_BYTES) or b""
            # The first and the last line are cut.
            lines = piece.decode(errors="replace").split("\n")[bool(offset) : -1]
            yield from filter(None, map(translate, lines))
