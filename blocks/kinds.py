"""The kinds of cluster, and the three ways to name one: `mock`, a cluster file or a saved block."""

import re
from pathlib import Path
from typing import Any

from blocks.kubernetes.settings import KubernetesSettings
from blocks.local_paths import with_secrets_beside
from blocks.mock.settings import MockSettings
from blocks.parsing import parse_settings, read_settings
from blocks.settings import ClusterSettings
from blocks.slurm.settings import SlurmSettings
from jobs.contract.errors import Mistake
from jobs.contract.suggest import did_you_mean

KINDS: dict[str, type[ClusterSettings]] = {
    "mock": MockSettings,
    "slurm": SlurmSettings,
    "kubernetes": KubernetesSettings,
}
_SECRETS = ("ngc_key", "ssh.passphrase", "ssh.password", "provision.credentials.*")


def names_block(reference: str) -> bool:
    return (
        bool(re.fullmatch(rf"({'|'.join(KINDS)})-cluster/[^/.]+", reference)) and not Path(reference).exists()
    )


def load_cluster(reference: str, folder: Path = Path()) -> ClusterSettings:
    """`folder` is where the relative path of a cluster file starts."""
    if reference == "mock":
        return MockSettings().relative_to(Path.cwd())
    if names_block(reference):
        from blocks.registered import load_saved

        return load_saved(reference).relative_to(Path.cwd())
    path = folder / Path(reference).expanduser()
    if not path.exists() and (suggestion := did_you_mean(reference, ["mock"])) and not path.suffix:
        raise Mistake(f'"{reference}" is neither a cluster file nor a saved block.{suggestion}')
    values = with_secrets_beside(path.parent, read_settings(path, *KINDS.values()), *_SECRETS)
    return parse_cluster(values, str(path)).relative_to(path.absolute().parent)


def parse_cluster(values: dict[str, Any], source: str) -> ClusterSettings:
    kind = values.get("kind")
    if not isinstance(kind, str) or kind not in KINDS:
        problem = f'"{kind}" is not a kind of cluster' if kind else "kind is missing"
        raise Mistake(
            f"{source}: {problem}. It is one of {', '.join(KINDS)}.{did_you_mean(str(kind), KINDS)}"
        )
    return parse_settings(KINDS[kind], values, source)
