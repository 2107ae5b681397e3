"""Refusing a misspelt lm-evaluation-harness task before the training that it would follow."""

import json
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from jobs.contract.errors import Mistake
from jobs.contract.suggest import did_you_mean

_LISTING = "import json; from lm_eval.tasks import TaskManager; print(json.dumps(TaskManager().all_tasks))"


def check_task_names(names: Sequence[str], own_words: set[str], key: str = "evaluate.tasks") -> None:
    """`own_words` are those in the user's task files. With no harness here, only the job can tell."""
    if not (spec := find_spec("lm_eval")) or not spec.origin:
        return
    unknown = [name for name in names if name not in own_words]
    # Most tasks are named as their file is, which spares the seconds that the harness's index takes.
    files = {path.stem for path in Path(spec.origin).with_name("tasks").rglob("*.yaml")} if unknown else set()
    for name in unknown:
        if name not in files and (known := _known_tasks()) and name not in known:
            raise Mistake(f'{key}: there is no task "{name}".{did_you_mean(name, known)}')


@cache
def _known_tasks() -> list[str]:
    """List the harness's tasks in a separate process, since it may import torch."""
    done = subprocess.run([sys.executable, "-P", "-c", _LISTING], capture_output=True, text=True)
    return [] if done.returncode else list(json.loads(done.stdout.splitlines()[-1]))
