"""Run in Megatron's venv: puts each set of flags on standard input through Megatron's own checks."""

import json
import os
import sys

from jobs.contract.errors import Mistake
from jobs.train.engines.megatron.arguments import configure, fitted

from megatron.training import global_vars  # isort: skip  # After the import that brings the shim.

# Megatron refuses this one fusion when Transformer Engine is absent, as it is here.
UNFUSED = {"no-rope-fusion": True}


def verdict(world_size, flags):
    os.environ["WORLD_SIZE"] = str(world_size)
    global_vars.unset_global_variables()
    try:
        configure(flags).validate()
    except Mistake as error:
        return str(error)
    return f"data parallel {global_vars.get_args().data_parallel_size}"


cases = json.load(sys.stdin)
verdicts = {
    name: [verdict(size, flags | UNFUSED), verdict(size, fitted(flags))]
    for name, (size, flags) in cases.items()
}
print(json.dumps(verdicts))
