"""`pretrain-flows resume`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from flows.cli.common import Assignments, Cluster, DetachFlag, JsonFlag
from flows.cli.pretrain import pretrain


def resume(
    name: Annotated[Path, Parameter(name="NAME", help="The run's name.")],
    /,
    *,
    cluster: Cluster = "",
    assignments: Assignments = (),
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> int:
    """Carry on with a run, from the settings and files that its folder keeps."""
    return pretrain(name, cluster=cluster, assignments=assignments, detach=detach, as_json=as_json)
