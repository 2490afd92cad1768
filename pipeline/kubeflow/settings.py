"""Settings for a run on Kubeflow Pipelines or Vertex AI."""

from typing import Annotated, Literal

from pydantic import Field

from preprocessing.settings import SettingsSection

Step = Literal[
    "all", "survey", "example-gen", "live-model", "statistics-gen", "schema-gen", "example-validator",
    "profile", "data-gate", "transform", "trainer", "predict", "evaluator", "pusher", "summary",
]  # fmt: skip
_NAME = r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?"
KubernetesName = Annotated[str, Field(pattern=f"^{_NAME}$")]


class Resources(SettingsSection):
    cpus: float | None = Field(None, gt=0)
    memory_gb: float | None = Field(None, gt=0)
    gpus: int | None = Field(None, ge=0)
    gpu_type: str | None = None


class KubeflowSettings(SettingsSection):
    target: Literal["kfp", "vertex"] | None = None
    pipeline_name: str | None = Field(None, pattern=r"^[a-z][-a-z0-9]{0,62}$")
    pipeline_root: str | None = None
    resources: dict[Step, Resources] = Field(default_factory=dict)

    kfp_host: str | None = None
    kfp_namespace: str | None = None
    volumes: dict[KubernetesName, Annotated[str, Field(pattern="^/")]] = Field(default_factory=dict)
    secret_variables: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(pattern=rf"^{_NAME}/[-.\w]+$")]
    ] = Field(default_factory=dict)
    secret_folders: dict[KubernetesName, Annotated[str, Field(pattern="^/")]] = Field(default_factory=dict)

    vertex_endpoint: str | None = None
    training_machines: int | None = Field(None, ge=1)
    training_machine_type: str = "n1-standard-8"

    def resources_of(self, step: Step) -> Resources:
        """Returns the resources under `all`, overridden by those of the step."""
        layers = (self.resources.get(name, Resources()) for name in ("all", step))
        return Resources(**{key: value for layer in layers for key, value in layer if value is not None})
