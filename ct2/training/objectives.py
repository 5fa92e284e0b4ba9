"""The papers' objectives, and the selection of objectives from the settings."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ct2.color.tokens import AB_LIMIT, TOKEN_AB, find_nearest_tokens
from ct2.networks.attention import MASKED_LOGIT
from ct2.networks.config import NetworkConfig
from ct2.networks.network import TrainingOutput
from ct2.training.objective import Objective, Targets
from ct2.training.perceptual import ChromaObjective, PerceptualObjective, SmoothnessObjective
from ct2.training.settings import TrainSettings

_NEIGHBOR_COUNT, _SIGMA = 5, 5.0
# A color's five nearest tokens are among the 16 nearest to the center of its 4-wide cell.
_CELL_SIZE, _CANDIDATE_COUNT = 4, 16
_POSITIVE_PAIR_WEIGHT = 100.0


def build_objectives(
    config: NetworkConfig, settings: TrainSettings, vgg_weights: dict[str, Tensor] | None = None
) -> dict[str, Objective]:
    """The keys name each objective's state in a checkpoint. `settings.needs_vgg` needs weights."""
    architecture, objectives = config.architecture, dict[str, Objective]()
    if architecture.head != "lcoder":
        objectives["tokens"] = TokenObjective(config, settings.class_weights)
    objectives["regression"] = RegressionObjective(smooth_l1=settings.l1_weight)
    if architecture.text_encoder and architecture.decoupling:
        objectives["occm"] = OccmObjective(occm=settings.occm_weight)
        if architecture.head != "lcoder":
            # The weight matters little, because no other loss reaches the grounding's parameters.
            objectives["grounding"] = GroundingObjective(grounding=0.1)
    if settings.needs_vgg:
        assert vgg_weights
        objectives["perceptual"] = PerceptualObjective(vgg_weights, settings)
    if settings.smoothness_weight:
        objectives["smoothness"] = SmoothnessObjective(smoothness=settings.smoothness_weight)
    if settings.chroma_weight:
        objectives["chroma"] = ChromaObjective(chroma=settings.chroma_weight)
    return objectives


class TokenObjective(Objective):
    """Equation 7: the KL divergence from soft labels, each stored as five tokens and weights."""

    candidates: Tensor
    token_ab: Tensor
    allowed: Tensor
    class_weights: Tensor

    def __init__(self, config: NetworkConfig, weighted: bool) -> None:
        super().__init__(classification=1.0)
        tables = {
            "candidates": find_nearest_tokens(_CELL_SIZE, _CANDIDATE_COUNT),
            "token_ab": TOKEN_AB,
            "allowed": config.get_allowed_tokens(),
            "class_weights": config.prior.class_weights if weighted else [1.0] * len(TOKEN_AB),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)

    def forward(self, output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
        tokens, labels = self.compute_soft_labels(targets.ab)
        # A true color that the mask forbids is dropped, because its loss would be infinite.
        labels = labels * self.allowed[output.bands[..., None], tokens]
        log_probabilities = output.logits.log_softmax(dim=2).gather(2, tokens)
        divergence = (torch.xlogy(labels, labels) - labels * log_probabilities).sum(dim=2)
        return {"classification": (divergence * self.class_weights[tokens[..., 0]]).mean()}

    def compute_soft_labels(self, ab: Tensor) -> tuple[Tensor, Tensor]:
        """Maps `ab` [..., 2] to tokens [..., 5], nearest first, and their Gaussian weights."""
        cell = ((ab + AB_LIMIT) / _CELL_SIZE).long().clamp(0, len(self.candidates) - 1)
        candidates = self.candidates[cell[..., 0], cell[..., 1]]
        offset = self.token_ab[candidates] - ab[..., None, :]
        distances = offset[..., 0] ** 2 + offset[..., 1] ** 2
        distances, order = distances.topk(_NEIGHBOR_COUNT, largest=False)
        return candidates.gather(-1, order), (-distances / (2 * _SIGMA**2)).softmax(dim=-1)


class RegressionObjective(Objective):
    """Equation 8."""

    def forward(self, output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
        return {"smooth_l1": F.smooth_l1_loss(output.ab / AB_LIMIT, targets.ab / AB_LIMIT)}


class OccmObjective(Objective):
    """The binary cross-entropy of every layer's OCCM.

    Weighting the positive pairs multiplies the optimal odds. The logits are shifted to cancel that,
    so the OCCM stays a probability; otherwise every noun would get every color.
    """

    def forward(self, output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
        assert output.caption_attention and targets.pairs is not None
        word_mask, occms, *_ = output.caption_attention
        logits = torch.stack(occms) + math.log(_POSITIVE_PAIR_WEIGHT)
        labels = targets.pairs[:, : word_mask.shape[1], : word_mask.shape[1]].float()
        losses = _POSITIVE_PAIR_WEIGHT * labels * F.softplus(-logits)
        losses = losses + (1 - labels) * F.softplus(logits)
        mask = word_mask[:, :, None] & word_mask[:, None]
        return {"occm": ((losses * mask).sum(dim=(2, 3)) / mask.sum(dim=(1, 2))).mean()}


class GroundingObjective(Objective):
    """A noun must select its patch, and the patch must prefer it to the other photos' nouns."""

    def forward(self, output: TrainingOutput, targets: Targets) -> dict[str, Tensor]:
        grounding = output.caption_attention and output.caption_attention.grounding
        assert grounding and targets.noun_indices is not None
        patches, nouns = targets.patch_indices, targets.noun_indices.clamp(min=0)
        rows = torch.arange(len(nouns), device=nouns.device)[:, None]
        labeled = targets.noun_indices >= 0
        queries, keys = grounding.queries[rows, patches], grounding.keys[rows, nouns]
        positives = (queries * keys).sum(dim=2, keepdim=True)
        negatives = (queries @ keys[:, 0].T).masked_fill(~labeled[:, 0], MASKED_LOGIT)
        noun_scores = torch.cat([positives, negatives], dim=2).log_softmax(dim=2)[..., 0]
        scores = (noun_scores + grounding.log_maps[rows, patches, nouns]) * labeled
        return {"grounding": -(scores.sum(dim=1) / labeled.sum(dim=1).clamp(min=1)).mean()}
