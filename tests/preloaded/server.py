"""server.py PATH ARGUMENT...: runs the mock's server at that path, with jobs in their clients' namespaces."""

import ctypes
import os
import runpy
import sys


def join(client):
    """The test Slurm has a network and an /etc/hosts of its own."""
    for kind in ("net", "mnt"):
        if os.readlink(theirs := f"/proc/{client}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


if __name__ == "__main__":
    # By its path, since the other interpreters of the tests don't have the project.
    runpy.run_path(sys.argv.pop(1))["main"](join)
