"""What the flow can tell of its jobs' variables."""

import os

from tasks.runtime.run import Run


def environment(run: Run) -> dict[str, str]:
    """The variables that decide how a job reaches a source, a bucket or the hub."""
    cluster = {name: value for name, value in run.cluster.env.items() if value is not None}
    return {
        **os.environ,
        **cluster,
        **{name: each.get_secret_value() for name, each in run.secrets().items()},
    }
