"""The MLflow pyfunc model. Each registered version holds a copy, so it uses only the public API."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE
from mlflow.pyfunc.model import PythonModel
from PIL import Image

from ct2 import Colorizer, CT2Error


class InvalidInputError(MlflowException, CT2Error):
    """MLflow's server returns the message of an MlflowException, and hides that of any other."""

    def __init__(self, message: str) -> None:
        super().__init__(message, INVALID_PARAMETER_VALUE)


class PyfuncColorizer(PythonModel):
    _skip_type_hint_validation = True  # MLflow would enforce type hints on `predict`

    def load_context(self, context: Any) -> None:
        self.colorizer = Colorizer.load(context.artifacts["model"])

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
        """Colorizes one photo, or a list or a table of them. Each result has its photo's type.

        A photo is a file's bytes, those bytes in base64, a PIL image or an array. It is never a
        path, because a served model must not read the server's files. `params` are the options
        of `Colorizer.__call__`, and a table's `caption` column overrides their caption.
        """
        items = _list_items(model_input)
        if items is None:
            return self._colorize_item(0, model_input, params or {})
        results = [self._colorize_item(i, item, params or {}) for i, item in enumerate(items)]
        return np.stack(results) if isinstance(model_input, np.ndarray) and results else results

    def _colorize_item(self, index: int, item: Any, options: dict[str, Any]) -> Any:
        try:
            photo, caption = _read_row(item) if isinstance(item, Mapping) else (item, None)
            return self._colorize_photo(photo, options | ({"caption": caption} if caption else {}))
        except (CT2Error, ValueError) as error:
            raise InvalidInputError(f"item {index}: {error}") from None

    def _colorize_photo(self, photo: Any, options: dict[str, Any]) -> Any:
        photo = _unwrap_scalar(photo)
        if isinstance(photo, str):
            try:
                data = base64.b64decode("".join(photo.split()), validate=True)
            except ValueError as error:
                raise ValueError(f"expected an image file in base64: {error}") from None
            return base64.b64encode(self._colorize_photo(data, options)).decode()
        if isinstance(photo, np.ndarray | list):
            return np.asarray(self.colorizer(_convert_array(np.asarray(photo)), **options))
        if isinstance(photo, bytes):
            buffer = io.BytesIO()
            self.colorizer(photo, **options).save(buffer, "PNG")
            return buffer.getvalue()
        if isinstance(photo, Image.Image):
            return self.colorizer(photo, **options)
        raise ValueError(f"expected bytes, base64, a PIL image or an array, not {photo!r:.50}")


def _list_items(model_input: Any) -> list[Any] | None:
    """Returns photos or rows, or None if `model_input` is a single one."""
    if isinstance(model_input, pd.DataFrame):
        return model_input.to_dict("records")
    if isinstance(model_input, Mapping):  # the server passes `instances` as columns
        photos = _list_items(model_input.get(_find_photo_column(model_input)))
        if photos is None:
            return None
        captions = np.asarray(model_input.get("caption"), object)
        if captions.shape not in ((), (len(photos),)):
            raise InvalidInputError(f"expected {len(photos)} captions, not {len(captions)}")
        pairs = zip(photos, np.broadcast_to(captions, len(photos)), strict=True)
        return [{"photo": photo, "caption": caption} for photo, caption in pairs]
    if isinstance(model_input, np.ndarray):
        dimensions = model_input.ndim
        is_batch = dimensions in (1, 4) or (dimensions == 3 and model_input.shape[2] > 4)
        return list(model_input) if is_batch else None
    return list(model_input) if isinstance(model_input, list | tuple | pd.Series) else None


def _find_photo_column(row: Mapping[Any, Any]) -> Any:
    return "photo" if "photo" in row else next((key for key in row if key != "caption"), None)


def _read_row(row: Mapping[Any, Any]) -> tuple[Any, Any]:
    """Returns the photo, and the caption or None."""
    caption = _unwrap_scalar(row.get("caption"))
    return row.get(_find_photo_column(row)), None if pd.isna(caption) is True else caption


def _unwrap_scalar(value: Any) -> Any:
    """The server converts each JSON scalar to an array with no dimensions."""
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else value


def _convert_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., 0] if array.shape[2:] == (1,) else array
    if not (pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (2,), (3,), (4,))):
        raise ValueError(f"expected an array [height, width, up to 4], not {list(array.shape)}")
    if pixels.dtype != np.uint16 or pixels.ndim == 3:
        if pixels.dtype.kind not in "biu" or pixels.min() < 0 or pixels.max() > 255:
            raise ValueError("an array must hold integers from 0 to 255")
        pixels = pixels.astype(np.uint8)
    return Image.fromarray(pixels)


mlflow.models.set_model(PyfuncColorizer())
