"""A model is one directory, with `model.json` and `model.safetensors`. Imports no torch."""

import hashlib
import json
from dataclasses import dataclass

from pydantic import ValidationError

from ct2.errors import CT2Error, UsageError, check_format_version
from ct2.models.spec import FORMAT_VERSION, ModelSpec
from ct2.settings import describe_validation_error
from ct2.storage import Location

SPEC_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"


@dataclass(frozen=True)
class ModelDirectory:
    location: Location
    spec: ModelSpec
    label: str  # the model's name in manifests and reports

    @classmethod
    def open(cls, location: Location, label: str | None = None) -> ModelDirectory:
        path = location / SPEC_FILE
        if not path.get_info():
            raise UsageError(f"{location} is not a model directory: it has no {SPEC_FILE}")
        try:
            fields = json.loads(path.read())
            check_format_version(fields["format_version"], FORMAT_VERSION, location)
            spec = ModelSpec.model_validate(fields)
        except ValidationError as error:
            raise CT2Error(f"{path} is corrupt: {describe_validation_error(error)}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise CT2Error(f"{path} is corrupt: {error!r}") from None
        return cls(location, spec, label or str(location))

    @classmethod
    def write(cls, location: Location, spec: ModelSpec, weights: bytes) -> ModelDirectory:
        sha256 = hashlib.sha256(weights).hexdigest()
        spec = spec.model_copy(update={"format_version": FORMAT_VERSION, "weights_sha256": sha256})
        (location / WEIGHTS_FILE).write(weights)
        # Written last, so its presence marks a complete directory.
        (location / SPEC_FILE).write(spec.model_dump_json(indent=1).encode())
        return cls(location, spec, str(location))

    def read_weights(self) -> bytes:
        path = self.location / WEIGHTS_FILE
        if not path.get_info():
            raise CT2Error(f"the model's weights file {path} does not exist")
        data = path.read()
        if hashlib.sha256(data).hexdigest() != self.spec.weights_sha256:
            raise CT2Error(f"{path} does not match weights_sha256: it is truncated or was replaced")
        return data
