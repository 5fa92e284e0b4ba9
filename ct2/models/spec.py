"""The content of `model.json`: everything about a model except its weights. Imports no torch."""

import hashlib
from typing import Any, Literal

from pydantic import Field

from ct2.networks.config import NetworkConfig
from ct2.settings import Settings

FORMAT_VERSION = 3  # version 2 added adapters, and version 3 the group detector


class HubFile(Settings):
    repository: str
    name: str
    revision: str
    sha256: str


class ModelSpec(NetworkConfig):
    format_version: Literal[1, 2, 3] = 3
    weights_sha256: str = ""
    from_hub: tuple[HubFile, ...] = ()  # the encoders' files, if the weights file omits them
    provenance: dict[str, Any] = Field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Identifies the model's output. Defaults are excluded, so a new field changes no digest."""
        fields = self.model_dump_json(
            exclude={"format_version", "provenance"}, exclude_defaults=True
        )
        return hashlib.sha256(fields.encode()).hexdigest()[:16]

    @property
    def earlier_digests(self) -> tuple[str, ...]:
        """The digests that a shipped model had in earlier releases. Their work is not repeated."""
        return tuple(self.provenance.get("replaces", ()))
