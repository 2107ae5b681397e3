"""The deployments that people start by hand, and putting deployments on a server."""

from collections.abc import Sequence
from typing import Any

from prefect.client.orchestration import get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from blocks.base_block import synchronously
from blocks.registered import BLOCKS, saved_mock
from flows.plan import plan
from flows.pretrain import prepare_data, pretrain, sweep
from flows.provision import provision, teardown
from flows.short_form import train_a_model
from flows.validate import validate
from jobs.contract.errors import Mistake


def register_blocks() -> dict[str, Any]:
    """Returns a reference to the saved mock."""
    for block in BLOCKS:
        synchronously(block.register_type_and_schema)
    return saved_mock()


def on_demand(default_cluster: dict[str, Any]) -> list[RunnerDeployment]:
    preset = {"cluster": default_cluster}
    flows: list[tuple[Any, dict[str, Any]]] = [
        (plan, preset),
        (train_a_model, preset),
        (pretrain, preset),
        (sweep, preset),
        (prepare_data, preset),
        (validate, preset),
        (provision, {}),
        (teardown, {}),
    ]
    return [
        RunnerDeployment.from_flow(
            flow,
            flow.name,
            parameters=values,
            description=flow.description.splitlines()[0],
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        for flow, values in flows
    ]


def deploy(deployments: Sequence[RunnerDeployment], work_pool: str) -> None:
    """Hand them to a work pool, whose workers have this package installed."""
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(work_pool)
        except ObjectNotFound as error:
            raise Mistake(
                f'Prefect has no work pool "{work_pool}". `prefect work-pool create` makes one.'
            ) from error
    for deployment in deployments:
        synchronously(deployment.apply, work_pool_name=work_pool)
