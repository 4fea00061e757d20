"""A method of your own: self-training on confident predictions, with a threshold that follows the stream."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

import acclimate
from acclimate.parts.learner import Learner
from acclimate.parts.masks import mean_where
from acclimate.parts.statistics import Statistics


class SelfTraining(acclimate.Method):
    name = "self-training"

    lr: NonNegativeFloat = 1e-3  # An annotated attribute is an option.

    def check(self, network: acclimate.Network) -> None:
        if not network.affine_names():
            raise acclimate.AcclimateError("self-training needs normalisation layers; use lame.")

    def setup(self, network: acclimate.Network) -> None:
        super().setup(network)
        self.statistics = Statistics(network)
        self.learner = Learner(network, network.affine_names(), "adam")
        self.threshold = nn.Buffer(torch.zeros(()))  # Whatever changes is a buffer.

    def predict(self, images: Tensor) -> Tensor:
        return self.network(images, self.statistics.batch)

    def step(self, images: Tensor) -> Tensor:
        logits = self.predict(images)
        self.statistics.follow(len(images))
        confidence, labels = logits.detach().softmax(1).max(1)
        kept = confidence > self.threshold
        losses = F.cross_entropy(logits, labels, reduction="none")
        self.learner.minimise(mean_where(losses, kept), self.lr, kept)
        self.threshold.lerp_(confidence.mean(), 0.1)
        return logits

    def frozen(self) -> tuple[acclimate.Network, Statistics]:
        return self.network, self.statistics
