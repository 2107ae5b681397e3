"""Simulated GPU hardware: stand-ins for `nvidia-smi`, `dcgmi`, `all_reduce_perf` and the compute test.

They are shell scripts, so that hundreds of nodes can run them at once. Each reads `PF_NODE`, `PF_NODELIST`
and `PF_MOCK_FAULTS` (`node=kind,...`), and prints what the real tool would.
"""

import os
from importlib import resources
from pathlib import Path

from jobs.contract.atomic import write_atomically

SIMULATED_FLOOR = 150.0
"""In GB/s, for messages of 1 GiB or more. Healthy simulated pairs reach about 186, and slow ones 70."""
SIMULATED_NVLINK_FLOOR = 600.0
"""The same within an NVLink domain, where healthy pairs reach about 720."""


def install_tools(folder: Path) -> dict[str, str]:
    """Write the tools into `folder`, and return the variables by which jobs find them."""
    for tool in resources.files("blocks.mock").joinpath("tools").iterdir():
        path, content = folder / tool.name, tool.read_bytes()
        if not (os.access(path, os.X_OK) and path.read_bytes() == content):
            write_atomically(path, content, 0o777)
    return {"PATH": f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}
