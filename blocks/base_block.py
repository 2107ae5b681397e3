"""What all our Prefect blocks share, with the private names of Prefect's that this layer needs."""

from collections.abc import Callable
from typing import Any

from prefect.blocks.core import Block, schema_extra
from prefect.filesystems import RemoteFileSystem
from pydantic import ConfigDict, model_validator

from blocks.settings import ClusterSettings


def synchronously(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call one of Prefect's methods that would return a coroutine inside a user's async flow."""
    return method(*args, **kwargs, _sync=True)


def _open_schema(schema: dict[str, Any], model: type[Any]) -> None:
    schema_extra(schema, model)
    schema["additionalProperties"] = True


def _for_both_uis(schema: Any) -> Any:
    """Spells unions as V1 needs them. V2 shows tabs for each of these spellings."""
    if isinstance(schema, list):
        return [_for_both_uis(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    spelt = {key: value if key == "default" else _for_both_uis(value) for key, value in schema.items()}
    if isinstance(spelt.get("type"), list):
        # One list of types leaves V1's whole form blank.
        spelt["anyOf"] = [{"type": each} for each in spelt.pop("type")]
    elif any("$ref" in each or "oneOf" in each for each in spelt.get("anyOf", ())):
        # V1 loses an optional section, or demands its keys. It doesn't know oneOf, so it asks for JSON.
        spelt["oneOf"] = spelt.pop("anyOf")
    return spelt


def _rank(cluster: type[ClusterSettings], name: str) -> int:
    scheduler, _, rest = (cluster.model_fields[name].description or "").partition(": ")
    if (
        rest
        and scheduler in ("Slurm", "Kubernetes")
        and scheduler.lower() != cluster.model_fields["kind"].default
    ):
        return 4
    if name == "kind":
        return 3
    return 0 if name == "workdir" else 2 if name in ClusterSettings.model_fields else 1


class BaseBlock(Block):
    # Prefect's own blocks take any key, which would let a misspelt one pass. The schema stays open, since
    # the server checks a reference to a saved block against it.
    model_config = ConfigDict(extra="forbid", json_schema_extra=_open_schema)
    # Without a logo the UI shows a broken image, and it takes only a web address.
    _logo_url = RemoteFileSystem._logo_url  # type: ignore[assignment]

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A cluster's form begins with what is its own, and ends with what only other schedulers heed."""
        schema: dict[str, Any] = _for_both_uis(super().model_json_schema(*args, **kwargs))
        if issubclass(cls, ClusterSettings):
            fields = schema.get("properties", {})
            for position, name in enumerate(sorted(fields, key=lambda name: _rank(cls, name))):
                fields[name]["position"] = position
        return schema

    @model_validator(mode="before")
    @classmethod
    def _without_own_slug(cls, values: Any) -> Any:
        """Prefect adds this key when it writes a block out, and it must be readable again."""
        if isinstance(values, dict) and values.get("block_type_slug") == cls.get_block_type_slug():
            return {key: value for key, value in values.items() if key != "block_type_slug"}
        return values
