"""The settings of the trainer. Imports no torch."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ct2.hardware import Precision
from ct2.settings import Role, Settings

Fraction = Annotated[float, Field(ge=0, le=1)]
OpenFraction = Annotated[float, Field(ge=0, lt=1)]
BlockCount = NonNegativeInt | Literal["all"]
OperationalCount = Annotated[PositiveInt, Role.OPERATIONAL]


class TrainSettings(Settings):
    steps: PositiveInt | None = Field(None, description="optimizer steps; overrides train.epochs")
    epochs: PositiveFloat = Field(10, description="passes over the training photos")
    batch_size: PositiveInt = Field(16, description="photos per step, summed over all workers")
    accumulate: OperationalCount = Field(1, description="micro-batches per step, to save memory")
    seed: NonNegativeInt = Field(0, description="seeds the initialization, the order and the crops")
    precision: Precision = Field("auto", description="fp32, bf16, or auto for bf16 if it is native")
    compile: Annotated[bool, Role.OPERATIONAL] = Field(
        True, description="on a GPU, apply torch.compile to the encoder's blocks"
    )

    optimizer: Literal["muon", "adamw", "sgd"] = Field(
        "muon", description="adamw, sgd, or muon, which uses AdamW for vectors and the encoder"
    )
    lr: PositiveFloat = Field(2e-3, description="peak learning rate")
    final_lr: NonNegativeFloat = Field(1e-5, description="learning rate at the end of the schedule")
    power: PositiveFloat = Field(0.9, description="exponent of the polynomial schedule")
    warmup: OpenFraction = Field(0.03, description="fraction of the steps with a linear warmup")
    momentum: float = Field(0.9, gt=0, lt=1, description="SGD's momentum, or AdamW's first beta")
    weight_decay: NonNegativeFloat = Field(0.05, description="applied to matrices and kernels")
    clip: NonNegativeFloat = Field(1.0, description="maximum gradient norm; 0 disables clipping")
    average: OpenFraction = Field(0.0, description="decay of the weights' EMA; 0 disables it")
    tune_blocks: BlockCount = Field(
        0, description="how many of the encoder's last blocks to train, or all; 0 freezes it"
    )
    lora_blocks: BlockCount = Field(
        0, description="how many of the encoder's last blocks train their model.lora_rank adapters"
    )
    encoder_lr_scale: PositiveFloat = Field(0.05, description="multiplies lr for the encoder")
    base_lr_scale: Fraction = Field(
        1.0, description="multiplies lr for a caption model's color decoder; 0 freezes it"
    )
    dropout: OpenFraction = Field(0.0, description="dropout rate in the decoder's transformers")
    drop_path: OpenFraction = Field(0.0, description="drop path rate in trained encoder blocks")

    pixels: PositiveInt = Field(512, description="pixels per photo that the loss is computed on")
    class_weights: bool = Field(False, description="give rare colors more weight in the loss")
    l1_weight: NonNegativeFloat = Field(10, description="weight of the smooth L1 loss")
    occm_weight: NonNegativeFloat = Field(0.2, description="weight of the OCCM loss")
    lpips_weight: NonNegativeFloat = Field(0, description="weight of the perceptual loss, LPIPS")
    adversarial_weight: NonNegativeFloat = Field(0, description="weight of the adversarial loss")
    smoothness_weight: NonNegativeFloat = Field(0, description="weight of the penalty on stains")
    chroma_weight: NonNegativeFloat = Field(
        0, description="weight of the error in a photo's chroma"
    )
    perceptual_size: int = Field(
        128, ge=32, le=1024, description="side of the image for LPIPS and the discriminator"
    )

    size: PositiveInt | None = Field(None, description="crop size; by default model.size")
    min_area: Fraction = Field(
        0.2, description="minimum fraction of a photo in a crop; at least 0.85 with captions"
    )
    max_aspect: float = Field(
        1, ge=1, le=4, description="largest aspect ratio of the crops; their area stays train.size²"
    )
    recolor: Fraction = Field(0.6, description="probability of changing a caption's named hues")
    splice: Fraction = Field(0.6, description="probability of adding an object to a caption")
    focus: Fraction = Field(0.15, description="fraction of the loss's pixels on named objects")
    aging: Fraction = Field(0.3, description="probability of adding blur, fading and grain")
    damage: Fraction = Field(
        0, description="probability of simulating an old print's film, stains and scan instead"
    )
    views: PositiveInt | None = Field(
        None, description="fixed crops per photo, whose features a frozen encoder caches"
    )

    log_every: OperationalCount = Field(10, description="steps between logged losses")
    validate_every: OperationalCount = Field(200, description="steps between validations")
    checkpoint_every: OperationalCount = Field(100, description="steps between checkpoints")

    @property
    def tunes_encoder(self) -> bool:
        return bool(self.tune_blocks or self.lora_blocks)

    @property
    def needs_vgg(self) -> bool:
        return bool(self.lpips_weight or self.adversarial_weight)

    def get_total_steps(self, photo_count: int) -> int:
        return self.steps or math.ceil(self.epochs * photo_count / self.batch_size)

    def get_learning_rate(self, step: int, total_steps: int) -> float:
        """`step` counts from 0."""
        final_lr = min(self.final_lr, self.lr)
        warmup = min(1, (step + 1) / max(1, self.warmup * total_steps))
        return warmup * (final_lr + (self.lr - final_lr) * (1 - step / total_steps) ** self.power)
