"""The pip requirements of a pyfunc model, including a wheel of ct2 itself."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from ct2.models.references import SHIPPED_DIRECTORY

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def list_pinned_dependencies() -> list[str]:
    """Pins ct2's core dependencies and MLflow to the installed versions."""
    declared = map(Requirement, metadata.requires("ct2") or ())
    names = [each.name for each in declared if not each.marker or each.marker.evaluate()]
    # An index has no local versions, such as torch's `+cpu`.
    return [f"{name}=={Version(metadata.version(name)).public}" for name in ("mlflow", *names)]


def write_wheel(directory: Path) -> Path:
    """Packs the running ct2, without the shipped models. A `ct2` on a public index is unrelated."""
    files = {
        f"ct2/{path.relative_to(_PACKAGE_DIRECTORY).as_posix()}": path.read_bytes()
        for path in sorted(_PACKAGE_DIRECTORY.rglob("*"))
        if path.is_file()
        and path.parent.name != "__pycache__"
        and SHIPPED_DIRECTORY not in path.parents
    }
    # MLflow reuses an environment whose requirements are equal, so the name identifies the code.
    code_hash = hashlib.sha256(_format_record(files).encode()).hexdigest()[:12]
    version = f"{Version(metadata.version('ct2')).public}+h{code_hash}"
    info = f"ct2-{version}.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: ct2\nVersion: {version}\n".encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = f"{_format_record(files)}{info}/RECORD,,\n".encode()
    path = directory / f"ct2-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _format_record(files: dict[str, bytes]) -> str:
    def encode_hash(data: bytes) -> str:
        return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

    return "".join(f"{name},sha256={encode_hash(d)},{len(d)}\n" for name, d in files.items())
