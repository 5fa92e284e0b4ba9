"""The pyfunc model: in Python, and behind MLflow's scoring server."""

import base64
import io
import json
import os
import socket
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import psutil
import pytest
import requests
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from PIL import Image
from support import create_photo, encode_image, wait_until

from ct2 import Colorizer, CT2Error
from ct2.inference.options import ColorizeOptions
from ct2.models.references import resolve_model
from ct2.tracking import configure_mlflow
from ct2.tracking.logged_model import save_pyfunc

PHOTOS = [create_photo(seed, 48, 32).convert("L") for seed in (1, 2)]
FILES = [encode_image(photo, "PNG") for photo in PHOTOS]
TEXTS = [base64.b64encode(file).decode() for file in FILES]
ROWS = [{"id": 7, "photo": TEXTS[0], "caption": "a red hat"}, {"id": 8, "photo": TEXTS[1]}]
COLUMNS = {"id": [7, 8], "photo": TEXTS, "caption": ["a red hat", None]}


@pytest.fixture(scope="module")
def model_path(caption_model, tmp_path_factory):
    configure_mlflow()
    save_pyfunc(resolve_model(caption_model), path := tmp_path_factory.mktemp("pyfunc") / "model")
    return path


@pytest.fixture(scope="module")
def model(model_path):
    return mlflow.pyfunc.load_model(str(model_path))


@pytest.fixture(scope="module")
def colorizer(caption_model):
    return Colorizer.load(caption_model)


def decode_png(data):
    data = base64.b64decode(data) if isinstance(data, str) else data
    return Image.open(io.BytesIO(data), formats=["PNG"])


def post_json(model, payload):
    response = scoring_server.invocations(json.dumps(payload), "application/json", model, None)
    return json.loads(response.response)["predictions"]


def test_each_result_has_the_type_of_its_photo(model, colorizer):
    expected = np.stack(list(map(colorizer, PHOTOS)))
    pngs = model.predict(FILES)
    assert np.array_equal(list(map(decode_png, pngs)), expected)
    assert model.predict(FILES[0]) == pngs[0]
    assert base64.b64decode(model.predict(base64.encodebytes(FILES[1]).decode())) == pngs[1]
    assert model.predict(pd.DataFrame({"scan": FILES})) == model.predict(pd.Series(FILES)) == pngs
    assert isinstance(image := model.predict(PHOTOS[0]), Image.Image)
    assert np.array_equal(image, expected[0])
    assert np.array_equal(model.predict(np.asarray(PHOTOS[0])), expected[0])
    assert np.array_equal(model.predict(np.stack(PHOTOS)), expected)


def test_the_params_are_the_colorize_options(model, colorizer):
    defaults = {param.name: param.default for param in model.metadata.signature.params}
    assert defaults == ColorizeOptions().model_dump()
    params = {"saturation": 2, "size": 32, "compare": True, "caption": "a blue car"}
    assert np.array_equal(model.predict(PHOTOS[0], params), colorizer(PHOTOS[0], **params))
    with pytest.raises(CT2Error, match="saturation"):
        model.predict(PHOTOS[0], {"saturation": 9})


@pytest.mark.parametrize(
    "payload",
    [
        {"inputs": ROWS},
        {"inputs": COLUMNS},
        {"instances": [{"caption": None} | row for row in ROWS]},
        {"dataframe_records": ROWS},
        {"dataframe_split": json.loads(pd.DataFrame(COLUMNS).to_json(orient="split"))},
    ],
    ids=["inputs-rows", "inputs-columns", "instances", "records", "split"],
)
def test_a_standard_payload_may_have_extra_columns(model, colorizer, payload):
    results = post_json(model, payload | {"params": {"caption": "a blue car"}})
    expected = colorizer(PHOTOS[0], caption="a red hat"), colorizer(PHOTOS[1], caption="a blue car")
    assert np.array_equal(list(map(decode_png, results)), expected)


@pytest.mark.parametrize("key", ["inputs", "instances"])
def test_a_payload_may_hold_only_photos(model, key):
    assert post_json(model, {key: TEXTS}) == model.predict(TEXTS)
    assert post_json(model, {key: TEXTS[0]}) == model.predict(TEXTS[0])


@pytest.mark.parametrize("photo", [None, 3, "", "AAAA", __file__, [[0.5]], [[]], {"a": 1}])
def test_an_invalid_item_is_named_by_its_index(model, photo):
    with pytest.raises(MlflowException, match="item 1: ") as caught:
        post_json(model, {"dataframe_records": [{"photo": TEXTS[0]}, {"photo": photo}]})
    assert caught.value.get_http_status_code() == 400


def test_a_path_is_never_read(model, tmp_path):
    PHOTOS[0].save(path := tmp_path / "photo.png")
    for photo in (path, str(path)):
        with pytest.raises(CT2Error, match="item 0: "):
            model.predict(photo)


def test_the_input_example_is_valid(model, model_path):
    [result] = post_json(model, json.loads((model_path / "serving_input_example.json").read_text()))
    assert decode_png(result).mode == "RGB"


def test_the_requirements_are_pinned_and_include_ct2(model_path):
    *pins, wheel = (model_path / "requirements.txt").read_text().split()
    assert {f"{name}=={metadata.version(name)}" for name in ("mlflow", "timm")} <= set(pins)
    assert not [pin for pin in pins if pin.startswith(("ray", "ct2"))]
    with zipfile.ZipFile(model_path / wheel) as archive:
        names = archive.namelist()
    assert "ct2/api.py" in names
    assert not [name for name in names if "__pycache__" in name or "shipped" in name]


@pytest.mark.slow
def test_mlflow_serves_the_model_from_its_own_wheel(model_path, colorizer, tmp_path):
    [wheel] = model_path.glob("code/*.whl")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path, wheel]
    subprocess.run(install, check=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("mlflow"), "models", "serve", "-m", model_path]
    flags = ["--env-manager", "local", "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(
        [*command, *flags], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )

    def send_request():
        assert server.poll() is None
        try:
            return requests.post(f"http://127.0.0.1:{port}/invocations", json={"inputs": ROWS})
        except requests.ConnectionError:
            return None

    try:
        result = wait_until(send_request).json()["predictions"][1]
    finally:
        for process in (*psutil.Process(server.pid).children(recursive=True), server):
            process.kill()
    assert np.array_equal(decode_png(result), colorizer(PHOTOS[1]))
