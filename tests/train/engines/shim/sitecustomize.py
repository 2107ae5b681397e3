"""Puts the CPU shim under an engine's loop as that is imported, in a job and in its workers."""

import os
import signal
import sys
import types
import typing
from pathlib import Path

import typing_extensions

_PACKAGES = {
    "jobs.train.engines.megatron.arguments": "megatron.training",
    "jobs.train.engines.megatron.loop": "megatron.training",
    "jobs.train.engines.nemo.v2_loop": "nemo.collections.llm",
    "jobs.train.engines.nemo.v2_recipe": "nemo.collections.llm",
}


class _Finder:
    def find_spec(self, name, path, target=None):
        if package := _PACKAGES.get(name):
            sys.meta_path.remove(self)
            assert package.startswith("megatron") or os.environ.get("RANK") != "0", (
                "NeMo's telemetry would start"
            )
            from cpu_shim import pretend_cuda

            pretend_cuda(package).__enter__()
            if step := os.environ.get("SHIM_KILL_WHILE_SAVING"):
                _kill_once_while_saving(int(step))


def _kill_once_while_saving(step):
    """The engine has written its files and its own markers of success. One of the files is then cut short."""
    from jobs.train.checkpoints import store

    commit = store.commit

    def dying_commit(written, draft):
        marker = Path(written).parent.with_name("was-killed")
        if draft.step == step and not marker.exists():
            marker.touch()
            os.truncate(next(written.rglob("*.distcp")), 100)
            os.kill(os.getpid(), signal.SIGKILL)
        return commit(written, draft)

    store.commit = dying_commit


# Megatron is written for Python 3.12.
typing.override = typing_extensions.override
# It also imports SOAP, which Muon doesn't use, from a module that emerging-optimizers 0.3.0 lacks.
sys.modules["emerging_optimizers.legacy_soap"] = types.SimpleNamespace(SOAP=None)
sys.meta_path.insert(0, _Finder())
