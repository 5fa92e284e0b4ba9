"""A CLIP-type model's embeddings of images and captions, for R-precision."""

import numpy as np
import torch
import torch.nn.functional as F

from ct2.errors import UsageError
from ct2.hardware import get_default_device


class Clip:
    def __init__(self, name: str | None) -> None:
        """`name` is a directory, or a repository on the hub."""
        if not name:
            raise UsageError("r_precision needs evaluate.clip, e.g. openai/clip-vit-base-patch32")
        import transformers

        transformers.logging.disable_progress_bar()
        options = {"trust_remote_code": False}
        try:
            self.model = transformers.AutoModel.from_pretrained(name, **options).eval()
            self.processor = transformers.AutoProcessor.from_pretrained(name, **options)
        except Exception as error:  # the hub's client and the loaders raise many exception types
            reason = str(error).splitlines()[0]
            raise UsageError(f"evaluate.clip: cannot load {name}: {reason}") from None
        if not hasattr(self.model, "get_image_features"):
            raise UsageError(f"evaluate.clip: {name} does not embed both images and text")

    def embed_inputs(self, images: list[np.ndarray], caption: str) -> np.ndarray:
        """Returns unit vectors: one per image, then the caption's."""
        inputs = self.processor(text=[caption], images=images, truncation=True, return_tensors="pt")
        with torch.no_grad():
            output = self.model.to(get_default_device())(**inputs.to(get_default_device()))
        embeddings = torch.cat([output.image_embeds, output.text_embeds])
        return F.normalize(embeddings.float()).cpu().numpy()
