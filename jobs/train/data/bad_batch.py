"""Tell the flow what was in the batch of a spike or a NaN."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from jobs.contract.events import emit
from jobs.contract.inspection import InspectedSequence
from jobs.contract.train import TrainJob

_DOCUMENTS, _CHARACTERS = 8, 160


def tell_of_batch(job: TrainJob, step: int) -> None:
    """Whatever goes wrong here must not hide the failure itself."""
    rows = []
    with suppress(Exception):
        from jobs.train.data.inspection import sequences_of

        inspected = sequences_of(job, step)
        rows = list(islice((row for each in enumerate(inspected, 1) for row in _rows(*each)), _DOCUMENTS))
    emit("batch", step=step, documents=rows)


def _rows(number: int, sequence: InspectedSequence) -> Iterator[dict[str, str | int]]:
    places = [each.model_dump() for each in sequence.documents] or [{"start": 0}] * bool(sequence.text)
    stops = [*(each["start"] for each in places[1:]), len(sequence.text)]
    for place, stop in zip(places, stops, strict=False):
        text = " ".join(sequence.text[place.pop("start") : stop].split())[:_CHARACTERS]
        yield {"sequence": number, **{key: value for key, value in place.items() if value}, "text": text}
