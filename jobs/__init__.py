"""The programs that run on nodes."""

import gc
import os
import sys

__version__ = "0.1.0"

if " -m jobs." in " ".join(getattr(sys, "orig_argv", ())[:4]):
    # Imports take much of a short job's time, and leave no garbage. `program.run` turns this on again.
    gc.disable()
    # pydantic would read every installed package's metadata to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
