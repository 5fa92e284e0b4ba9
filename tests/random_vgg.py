"""A VGG-16 with random weights, for tests that need gradients but not meaningful features."""

from functools import cache

import torch
from torchvision.models import vgg


@cache
def create_vgg_weights():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        features = vgg.make_layers(vgg.cfgs["D"])
        for kernel in (p for p in features.parameters() if p.ndim == 4):
            torch.nn.init.kaiming_normal_(kernel)
    widths = enumerate((64, 128, 256, 512, 512))
    return features.state_dict(prefix="features.") | {
        f"linear.{i}": torch.ones(n) for i, n in widths
    }
