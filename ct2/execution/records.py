"""A stage writes its record last, which marks its directory in the workdir as complete."""

import json
import re
import uuid
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from ct2.errors import CT2Error, check_format_version
from ct2.storage import Location, map_concurrently

FINGERPRINT_PATTERN = "[0-9a-f]{16}"
_RECORD_PATH = rf"{FINGERPRINT_PATTERN}/record\.json"


class Record(BaseModel):
    format_version: int = 1
    stage: str
    algorithm_version: int = 1
    fingerprint: str  # a hash of the inputs and the settings
    result: str  # a hash of the output; later stages depend on it
    settings: dict[str, Any]
    flags: list[str] = []  # the settings that came from the command line
    upstream: dict[str, str]  # the results that it was computed from, by stage
    outputs: dict[str, Any]
    run_id: str

    def get_directory(self, workdir: Location) -> Location:
        return workdir / self.stage / self.fingerprint


class WorkdirInfo(BaseModel):
    format_version: int = 2  # selects how fingerprints are computed
    # Distinguishes this workdir's MLflow runs from those of an earlier one at the same path.
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)


def read_document[Document: BaseModel](location: Location, kind: type[Document]) -> Document | None:
    if not location.get_info():
        return None
    try:
        fields, latest = json.loads(location.read()), kind.model_fields["format_version"].default
        check_format_version(fields["format_version"], latest, location)
        return kind.model_validate(fields)
    except ValueError, KeyError, TypeError:
        raise CT2Error(f"{location} is corrupt; delete it, and run the command again") from None


def list_records(workdir: Location, stage: str) -> list[Record]:
    """Returns the record of every finished task of `stage`."""
    paths = sorted(info.path for info in (workdir / stage).list_files())
    files = [workdir / stage / path for path in paths if re.fullmatch(_RECORD_PATH, path)]
    return list(filter(None, map_concurrently(workdir, partial(read_document, kind=Record), files)))


def write_document(location: Location, document: BaseModel) -> None:
    location.write(json.dumps(document.model_dump(), indent=1).encode())


def read_workdir_info(workdir: Location) -> WorkdirInfo | None:
    return read_document(workdir / "workdir.json", WorkdirInfo)


def open_workdir(workdir: Location) -> WorkdirInfo:
    if not (info := read_workdir_info(workdir)):
        write_document(workdir / "workdir.json", info := WorkdirInfo())
    return info
