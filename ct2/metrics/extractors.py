"""The feature networks: VGG-16 for LPIPS and its Fréchet distance, Inception v3 for FID."""

from functools import cache
from importlib.resources import files

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models

from ct2.errors import UsageError
from ct2.models import hub
from ct2.models.tensor_files import load_torch_file
from ct2.storage import Location, hash_file, parse_location

VGG_WEIGHTS = "timm/vgg16.tv_in1k"
INCEPTION_WEIGHTS = "timm/inception_v3.tv_in1k"
# The SHA-256 prefix of inception_v3_google-1a9a5a14.pth. torch cannot load its format safely, and
# INCEPTION_WEIGHTS holds the same network.
_LEGACY_INCEPTION_DIGEST = "1a9a5a14"
EXTRACTOR_DESCRIPTIONS = {
    "lpips": f"VGG-16 ({VGG_WEIGHTS}), LPIPS 0.1 weights",
    "frechet_vgg": f"VGG-16 ({VGG_WEIGHTS}), pooled relu5_3",
    "fid": "torchvision's Inception v3, pool 3",
}
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_RELU_INDICES = (3, 8, 15, 22, 29)  # 1_2, 2_2, 3_3, 4_3 and 5_3


def load_vgg_weights() -> dict[str, Tensor]:
    with safetensors.safe_open(hub.download_file(VGG_WEIGHTS), "pt") as file:
        names = [name for name in list(file.keys()) if name.startswith("features.")]
        tensors = {name: file.get_tensor(name) for name in names}
    linear_weights = files("ct2.metrics") / "lpips_vgg.safetensors"
    return tensors | safetensors.torch.load(linear_weights.read_bytes())


def load_inception_weights(location: Location | None) -> dict[str, Tensor]:
    """Loads the file at `location`, or torchvision's weights from the hub if it is None."""
    if location and not location.get_info():
        raise UsageError(f"evaluate.fid_weights: {location} does not exist")
    if location is None or hash_file(location).startswith(_LEGACY_INCEPTION_DIGEST):
        location = parse_location(hub.download_file(INCEPTION_WEIGHTS))
    try:
        if location.name.endswith(".safetensors"):
            tensors = safetensors.torch.load(location.read())
        else:
            tensors = load_torch_file(location)
        return Inception(tensors).network.state_dict()
    except Exception as error:  # the loaders raise many exception types
        reason = str(error).splitlines()[0]
        raise UsageError(f"evaluate.fid_weights is not a loadable Inception v3: {reason}") from None


class Vgg(nn.Module):
    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        with torch.device("meta"):
            self.features = models.vgg16().features[: _RELU_INDICES[-1] + 1]
        self.linear = nn.ParameterList(weights[f"linear.{i}"] for i in range(len(_RELU_INDICES)))
        self.load_state_dict(weights, assign=True)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [B, 3, H, W] in 0 to 1. Returns each LPIPS to the first image, and pooled relu5_3."""
        features, pooled = self.extract_features(images)
        return self.compute_lpips(features, [layer[:1] for layer in features]), pooled

    def extract_features(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns LPIPS's five layers, with unit length at each position, and pooled relu5_3."""
        mean, std = _get_normalization(images.device)
        x, features = (images - mean) / std, []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in _RELU_INDICES:
                rows = x.permute(0, 2, 3, 1).float()
                unit = rows / (torch.linalg.vector_norm(rows, dim=3, keepdim=True) + 1e-10)
                features.append(unit.permute(0, 3, 1, 2))
        return features, x.float().mean(dim=(2, 3))

    def compute_lpips(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        layers = zip(first, second, self.linear, strict=True)
        distances = [((a - b).square_().mean(dim=(2, 3)) * w).sum(dim=1) for a, b, w in layers]
        return torch.stack(distances).sum(dim=0)


class Inception(nn.Module):
    """Follows the CT² release, so FID is comparable with the paper's but not with pytorch-fid."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.network = models.inception_v3(aux_logits=False, init_weights=False)
        self.network.fc = nn.Identity()
        used = {k: t for k, t in weights.items() if not k.startswith(("fc.", "AuxLogits."))}
        self.network.load_state_dict(used)

    def forward(self, images: Tensor) -> Tensor:
        # The release applies torchvision's input transform to values in 0 to 1, not to normalized ones.
        x = F.interpolate(images, (299, 299), mode="bilinear")
        mean, std = _get_normalization(images.device)
        return self.network(2 * (x * std + mean) - 1).float()


@cache  # a copy to a GPU would synchronize each training step
def _get_normalization(device: torch.device) -> tuple[Tensor, ...]:
    return torch.tensor([_MEAN, _STD], device=device).view(2, 1, 3, 1, 1).unbind()
