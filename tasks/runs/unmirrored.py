"""The checkpoints that would be lost with a cluster's storage."""

from blocks.cluster import Files
from blocks.connecting import connected
from blocks.settings import ClusterSettings
from jobs.contract.errors import PretrainError
from tasks.lineage.training_state import checkpoints_in
from tasks.provision.stage import locate
from tasks.runs.listing import stored_states
from tasks.runs.mirror import mirrored_ids


def storage_warning(cluster: ClusterSettings) -> str:
    try:
        with connected(located := locate(cluster)) as connection:
            lines = unmirrored(connection.files, located.workdir)
    except PretrainError as error:
        return f"The cluster can't be asked which checkpoints exist nowhere else: {error}"
    return (
        "\n  ".join(["These checkpoints exist nowhere else:", *lines])
        if lines
        else "No checkpoint exists only there."
    )


def unmirrored(files: Files, workdir: str) -> list[str]:
    lines = []
    for name in stored_states(files, workdir):
        kept, held = checkpoints_in(files, f"{workdir}/{name}"), mirrored_ids(files, f"{workdir}/{name}")
        if steps := [f"{each.step}" for each in kept if each.id not in held]:
            newest = f" (its newest, {kept[-1].step}, is mirrored)" if kept[-1].id in held else ""
            lines.append(f"{name}: step{'s' * (len(steps) > 1)} {', '.join(steps)}{newest}")
    return lines
