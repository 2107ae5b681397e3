"""Run a job's program again and again, stopped at each of its steps in turn.

Usage: MODULE kill|full. Try N reads `N/settings.json` and publishes into `N/records`. A step is any opening,
renaming, removal or sync of a file below the folder. It ends after the first try that reaches its end.
"""

import errno
import importlib
import itertools
import os
import runpy
import signal
import sys
from pathlib import Path


def _try(module, fault, last_step):
    steps = itertools.count(1)

    def step(event, arguments):
        ours = event in ("open", "os.rename", "os.remove") and f"{Path.cwd()}/{last_step}/" in str(
            arguments[0]
        )
        if (ours or event == "sync") and next(steps) == last_step:
            Path("struck").touch()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = lambda descriptor: step("sync", ())
    sys.addaudithook(step)
    os.environ["PF_RECORDS"] = os.path.abspath(f"{last_step}/records")
    sys.argv = [module, "--settings", f"{last_step}/settings.json"]
    del sys.modules[module]
    runpy.run_module(module, run_name="__main__")


def main(module, fault):
    for name in (module, "awkward", "gigatoken"):
        importlib.import_module(name)
    template = Path("settings.json").read_text()
    for number in itertools.count(1):
        Path(str(number)).mkdir()
        Path(f"{number}/settings.json").write_text(template.replace("FOLDER", os.path.abspath(str(number))))
        if os.fork() == 0:
            _try(module, fault, number)
            os._exit(0)
        os.wait()
        if not Path("struck").exists():
            return
        os.unlink("struck")


if __name__ == "__main__":
    main(*sys.argv[1:])
