"""Runs one of NeMo 1's scripts as one rank of the job. Needs no torch."""

import os
from collections.abc import Mapping, Sequence

from jobs.contract.errors import Mistake
from jobs.contract.placement import Placement
from jobs.train.engines.supervised import Supervised


def rank_variables(per_node: int) -> dict[str, str]:
    """Return the variables that torchrun would set. Lightning goes by them, on Slurm as on Kubernetes."""
    placement, local_rank = Placement(), int(os.environ.get("PF_LOCAL_RANK") or 0)
    variables = {
        "RANK": placement.node_rank * per_node + local_rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": placement.node_rank,
        "WORLD_SIZE": placement.nodes * per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "MASTER_ADDR": placement.master_addr,
        "MASTER_PORT": placement.master_port,
        "TORCHELASTIC_RUN_ID": "none",
    }
    return {name: str(value) for name, value in variables.items()}


class Script(Supervised):
    def __init__(self, path: str, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        if not os.path.isfile(path):
            raise Mistake(
                f"{path} isn't there. Set train.image to a container with NeMo 1, such as "
                "nvcr.io/nvidia/nemo:24.09, or the override nemo_dir to its source."
            )
        super().__init__("NeMo", [path, *arguments], variables)
