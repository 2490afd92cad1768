"""Settings for the output folder."""

from pydantic import Field

from preprocessing.settings import SettingsSection


class ServingSettings(SettingsSection):
    out: str = Field("out", min_length=1)
    keep_versions: int = Field(5, ge=2)
    private_folders: bool = True
