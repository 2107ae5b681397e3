"""How long it takes on the mock from a node's death to the next training step.

    python -m benchmarks.recovery

The peer is the same job's first start, from its submission to its first step: no recovery can be faster.
"""

import tempfile
from pathlib import Path

from blocks.mock.settings import MockSettings
from jobs.contract.events import parse_event
from tasks.corpus.stages import download, extract, tokenize
from tasks.runs.opening import open_run
from tasks.runtime.work import Attempt
from tasks.settings import RunSettings
from tasks.train.stage import train
from tasks.training_state import training_ledger

_TARGET_SECONDS = 45


def _step_times(attempt: Attempt) -> list[float]:
    events = map(parse_event, Path(attempt.job.folder, "0.0.log").read_text().splitlines())
    return [event["time"] for event in events if event and event["kind"] == "step"]


def main() -> None:
    settings = RunSettings.model_validate({"train": {"max_steps": 20, "checkpoint_every": 5}})
    with tempfile.TemporaryDirectory() as folder:
        cluster = MockSettings.model_validate(
            {"workdir": folder, "faults": [{"kind": "dies", "at_step": 12}]}
        )
        with open_run(settings, cluster, stages=[train]) as run:
            train(run, tokenize(run, extract(run, download(run))), None)
            first, second = training_ledger(run).attempts()
        # The node dies after the last step that it took part in, so this errs on the long side.
        before, after = _step_times(first), _step_times(second)
    recovery, start = after[0] - before[-1], before[0] - first.submitted
    print(f"From the node's death to the next step: {recovery:.1f} s (target: under {_TARGET_SECONDS} s)")
    print(f"  ending the job and checking its nodes: {second.submitted - before[-1]:.1f} s")
    print(f"  starting and resuming: {after[0] - second.submitted:.1f} s")
    print(f"The job's first start: {start:.1f} s. Recovery takes {recovery / start:.2f} times that.")


if __name__ == "__main__":
    main()
