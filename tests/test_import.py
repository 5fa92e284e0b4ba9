"""`ct2 import`, on a checkpoint in the authors' format."""

import re

import numpy as np
import pytest
import torch
from support import create_tiny_spec

from ct2.models.directory import ModelDirectory
from ct2.models.weights import initialize_network, load_network
from ct2.storage import parse_location

AUTHORS_NAMES = {
    r"encoder\.vit": "encoder",
    r"color_encoder\.tokens": "decoder.cls_emb",
    r"color_encoder\.position": "decoder.pos_color.proj.0",
    r"transformer\.position": "decoder.pos_patch.proj.0",
    r"transformer\.project": "decoder.proj_dec",
    r"transformer\.blocks": "decoder.blocks.0",
    r"transformer\.patch_out": "decoder.conv_layers.0",
    r"transformer\.color_out": "decoder.color_linear.0",
    r"transformer\.norm": "decoder.decoder_norm",
    r"query\.pixel_map\.weight": "decoder.proj_patch",
    r"query\.color_map\.weight": "decoder.proj_classes",
    r"query\.calibrate": "decoder.mask_norm",
    r"upsampler\.layers": "decoder.upsampler",
    r"regression\.layers": "decoder.upsampler_l1",
}
AUTHORS_LAYERS = [
    f"{3 * block + offset}{suffix}"
    for block in range(4)
    for offset, suffix in ((0, ".0"), (0, ".1"), (0, ".2"), (1, ""), (2, ""))
]


class FileCreatingPickle:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def priors(tmp_path):
    np.save(tmp_path / "q-prior.npy", np.ones(313))
    for band in range(4):
        np.save(tmp_path / f"L{band + 1}-all.npy", np.arange(313) % 4 == band)
    return tmp_path


def test_every_tensor_and_mask_is_imported(run_cli, priors, tmp_path):
    spec = create_tiny_spec("paper", encoder_depth=None, width=None)
    tensors = initialize_network(spec, pretrained=False, seed=0).state_dict()
    checkpoint = {"encoder.head.bias": torch.zeros(1000)}
    for name, tensor in tensors.items():
        name = re.sub(r"(?<=layers\.)\d+", lambda match: AUTHORS_LAYERS[int(match[0])], name)
        for pattern, replacement in AUTHORS_NAMES.items():
            name = re.sub(f"^{pattern}", replacement, name)
        checkpoint[name] = tensor.T if name.endswith(("proj_patch", "proj_classes")) else tensor
    torch.save({"model": checkpoint, "epoch": 9}, tmp_path / "checkpoint.pth")
    run_cli("import", tmp_path / "checkpoint.pth", "--priors", priors, "-o", tmp_path / "model")
    model = ModelDirectory.open(parse_location(tmp_path / "model"))
    torch.testing.assert_close(load_network(model).state_dict(), tensors)
    assert model.spec.prior.masks[1] == list(range(1, 313, 4))


def test_import_executes_no_code_from_a_checkpoint(run_cli, priors, tmp_path):
    torch.save({"model": FileCreatingPickle(tmp_path / "marker")}, tmp_path / "checkpoint.pth")
    command = "import", tmp_path / "checkpoint.pth", "--priors", priors, "-o", tmp_path / "model"
    assert "more than tensors" in run_cli(*command, status=1)
    assert not (tmp_path / "marker").exists()
