"""What a person runs. Every way in passes here first, so this is where a shadowed package is named."""

from importlib.util import find_spec
from pathlib import Path


def _refuse_shadowed_packages() -> None:
    root = Path(__file__).resolve().parent.parent
    for name in ("blocks", "data", "deployments", "jobs", "tasks"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != root / name:
            raise ImportError(
                f"{spec.origin} hides pretrain-flows' own package `{name}`. "
                "Rename it, or move it into a package of yours."
            )


_refuse_shadowed_packages()
