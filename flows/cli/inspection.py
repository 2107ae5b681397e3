"""The command that shows a step's text: `inspect`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

from cyclopts import Parameter

from flows.cli.common import Cluster, JsonFlag, split_step
from flows.cli.one_checkpoint import run_aside
from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from jobs.contract.inspection import InspectedSequence
from tasks.reporting.console import printable
from tasks.train.inspection import Batch
from tasks.train.inspection import inspect as inspect_stage

_OPENS, _CLOSES = "\u27e6", "\u27e7"


def inspect(
    name: Annotated[str, Parameter(name="NAME@STEP", help="A run's name or file, and a step from 1.")],
    /,
    *,
    cluster: Cluster = "",
    skipped: Annotated[
        bool, Parameter(help="Show the batches that were skipped just before the step.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a step's sequences as text, each with its corpus, file and record. The run may be training."""
    file, step = split_step(name)
    if not step.isdecimal():
        raise Mistake(f"Name a step by its number, as in {file}@100.")
    with run_aside(file, cluster, [], lambda _: [inspect_stage]) as run:
        batch = inspect_stage(run, int(step), skipped)
    if as_json:
        sequences = batch.inspected.model_dump(mode="json", exclude_none=True)["sequences"]
        facts = {"name": batch.run, "step": int(step), "skipped_batches": batch.skipped}
        print_json({"status": "done", **facts, "sequences": sequences})
    else:
        print(printable("\n".join(_lines(batch, int(step), skipped))))


def _lines(batch: Batch, step: int, skipped: bool) -> Iterator[str]:
    sequences = batch.inspected.sequences
    which = "Skipped before step" if skipped else "Step"
    yield f"{which} {step:,} of {batch.run}: {len(sequences):,} sequences."
    if batch.skipped and not skipped:
        yield f"Batches that were skipped just before it, which --skipped shows: {batch.skipped:,}."
    if any(each.learnt for each in sequences):
        yield f"What is learnt stands between {_OPENS} and {_CLOSES}."
    if not any(each.documents for each in sequences):
        yield "This data has no index of its documents."
    for number, sequence in enumerate(sequences, 1):
        yield f"\n=== sequence {number:,}"
        yield from _documents(sequence)
        if sequence.rejected is not None:
            yield f"--- rejected\n{sequence.rejected}"


def _documents(sequence: InspectedSequence) -> Iterator[str]:
    if not sequence.documents:
        yield _marked(sequence, 0, len(sequence.text)) or " ".join(map(str, sequence.tokens))
    borders = [*(each.start for each in sequence.documents), len(sequence.text)]
    for document, (start, stop) in zip(sequence.documents, pairwise(borders), strict=True):
        yield f"--- {f'{document.corpus}: ' * bool(document.corpus)}{document.file}, record {document.record}"
        yield _marked(sequence, start, stop)


def _marked(sequence: InspectedSequence, start: int, stop: int) -> str:
    pieces = []
    for first, last in [span for span in sequence.learnt or () if start <= span[0] < stop]:
        pieces += [sequence.text[start:first], _OPENS, sequence.text[first:last], _CLOSES]
        start = last
    return "".join([*pieces, sequence.text[start:stop]])
