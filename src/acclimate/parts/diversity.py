"""ROID's sample weights: high for predictions that are certain, and unlike the recent average."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from acclimate.parts.losses import entropy


class DiversityWeights(nn.Module):
    average: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("average", torch.full((classes,), 1 / classes))

    def weigh(self, logits: Tensor) -> Tensor:
        """Zero for the less diverse samples. The average then takes in the batch."""
        logits = logits.detach()
        p = logits.softmax(1)
        diversity = _unit_range(1 - F.cosine_similarity(p, self.average[None]))
        certainty = _unit_range(-entropy(logits))
        self.average.lerp_(p.mean(0), 0.1)
        return (3 * diversity * certainty).exp() * (diversity >= diversity.mean())


def _unit_range(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values - low) / (high - low).clamp_min(1e-12)
