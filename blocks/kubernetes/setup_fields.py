"""The keys of the `setup` section of a Kubernetes cluster file."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from jobs.contract.settings import Duration, Settings


class ChartSettings(Settings):
    """One Helm chart that `setup` may install."""

    install: bool | Literal["auto"] = Field(
        "auto", description="Install it if it is missing. auto: if this cluster file has a use for it."
    )
    chart: str = Field(
        "",
        pattern=r"^([^-\x00-\x1f][^\x00-\x1f]*)?$",
        description="Your own copy: an oci:// address, or a path from / or ./. Empty: the maker's.",
    )
    repository: str = Field(
        "", pattern=r"^(https?://[^@\s]+)?$", description="Your own Helm repository that has the chart."
    )
    version: str = Field("", pattern=r"^(v?\d[\w.+-]*)?$", description="Empty: the pinned version.")
    values: dict[str, Any] = Field({}, description="Merged over our values, in the chart's own keys.")


class SetupSettings(Settings):
    """What `pretrain-flows setup` installs."""

    gpu_operator: ChartSettings = Field(ChartSettings(), description="NVIDIA's GPU Operator.")
    network_operator: ChartSettings = Field(ChartSettings(), description="NVIDIA's Network Operator.")
    dra_driver: ChartSettings = Field(ChartSettings(), description="NVIDIA's DRA driver, for NVLink domains.")
    trainer: ChartSettings = Field(ChartSettings(), description="Kubeflow Trainer.")
    timeout: Duration = Field(
        1200, ge=1, description="The longest to wait for a chart's pods, and then for the nodes' GPUs."
    )

    def relative_to(self, folder: Path) -> Self:
        local = {
            name: each.model_copy(update={"chart": str(folder / each.chart)})
            for name, each in self
            if isinstance(each, ChartSettings) and each.chart.startswith(".")
        }
        return self.model_copy(update=local)
