"""Downloads a published model from the hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import errors, list_repo_files, snapshot_download

from jobs.contract.errors import NO_NETWORK, Mistake, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.remote import TRANSIENT_STATUSES


def download_model(hub_id: str, commit: str, folder: Path, asker: str, others: Sequence[str] = ()) -> Path:
    """Its config, its weights in one format, and the files that `others` match. Errors name the `asker`."""
    emit("progress", done=0, total=0, unit="", text=f"downloading {hub_id}")
    try:
        names = list_repo_files(hub_id, revision=commit)
        is_safe = any(name.startswith("model.safetensors") for name in names)
        patterns = ["config.json", "model*.safetensors*" if is_safe else "pytorch_model*.bin*", *others]
        snapshot_download(hub_id, revision=commit, local_dir=folder, allow_patterns=patterns)
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if status and status not in TRANSIENT_STATUSES:
            raise Mistake(
                f"{asker}: the hub answered {status} for {hub_id}. A gated model needs HF_TOKEN in `secrets`."
            ) from error
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if status or "TransportError" in kinds or isinstance(error, errors.LocalEntryNotFoundError):
            raise TransientError(f"Can't fetch {hub_id}: {error}\n{NO_NETWORK}", Cause.NETWORK) from error
        raise
    return folder
