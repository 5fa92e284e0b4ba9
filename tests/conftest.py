import gc
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from ct2.cluster import launch

# Before Ray or MLflow is imported: the tests, and the commands that they start, stay on loopback.
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
launch.configure_ray(embedded=True)
os.environ["OMP_NUM_THREADS"] = (
    "1"  # on tiny models, thread synchronization costs more than it saves
)
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "AWS_EC2_METADATA_DISABLED": "true"}
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # as in ct2.models.hub, for timm's downloads
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 24 * 3600))
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """The tests that share Ray run in one process, in order. So do the others of each file."""
    for item in items:
        uses_ray = "ray_cluster" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("ray" if uses_ray else item.path.stem))


def pytest_sessionfinish():
    gc.unfreeze()  # the CLI freezes objects, which extension modules would report as leaks at exit


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def reset_mlflow_uris():
    """MLflow keeps its URIs in globals and in the environment, where the next test would read them."""
    yield
    if mlflow := sys.modules.get("mlflow"):
        mlflow.set_tracking_uri(None)
        mlflow.set_registry_uri(None)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def ray_cluster(isolated_cache):
    with launch.connect_ray(None):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a small, untrained model whose colors depend strongly on the photo."""
    from support import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def caption_model(tmp_path_factory):
    """Like `tiny_model`, with a text encoder."""
    from support import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("caption-model"), "lcoder-light")


@pytest.fixture(scope="session")
def workflow(ray_cluster, tmp_path_factory):
    """One finished `ct2 run`. test_workflow_registry.py re-trains it, and so sorts last."""
    import mlflow
    from support import (
        MARKUP_NAME,
        TINY_RECIPE,
        create_scene,
        encode_image,
        read_latest_record,
        write_scenes,
    )

    from ct2.cli import main

    root = tmp_path_factory.mktemp("workflow")
    train, val = write_scenes(root / "train", range(24)), write_scenes(root / "val", range(50, 55))
    create_scene(55).save(val / MARKUP_NAME)
    shutil.copy(train / "scene.0.jpg", train / "scene0-copy.jpg")
    shutil.copy(val / "scene.50.jpg", train / "leak.jpg")
    create_scene(99).convert("L").save(train / "gray.jpg")
    (train / "broken.jpg").write_bytes(encode_image(create_scene(98))[:400])
    (train / "notes.txt").write_text("not a photo")
    recipe, workdir = root / "tiny.yaml", root / "work"
    recipe.write_text(f"{TINY_RECIPE}workdir: {workdir}\ndata: {{train: {train}, val: {val}}}\n")
    assert main(["run", str(recipe)]) == 0
    client = mlflow.MlflowClient(*[f"sqlite:///{workdir}/mlflow.db"] * 2)
    return SimpleNamespace(
        root=root,
        recipe=recipe,
        workdir=workdir,
        client=client,
        model_directory=read_latest_record(workdir, "train")["directory"] / "model",
        get_stage_run=lambda stage: client.get_run(read_latest_record(workdir, stage)["run_id"]),
    )


@pytest.fixture
def workflow_copy(workflow, tmp_path):
    """A copy of `workflow`'s workdir that a test may modify, with the arguments that select it."""
    workdir = shutil.copytree(workflow.workdir, tmp_path / "work")
    return SimpleNamespace(workdir=workdir, arguments=(workflow.recipe, "--workdir", workdir))


@pytest.fixture
def run_cli(capfd):
    """Runs the CLI in this process, checks its exit status, and returns its output."""
    from ct2.cli import main

    def run_command(*arguments, status=0):
        capfd.readouterr()
        actual_status = main([str(argument) for argument in arguments])
        output = "".join(capfd.readouterr())
        assert actual_status == status, output
        assert "Traceback" not in output, output
        return output

    return run_command
