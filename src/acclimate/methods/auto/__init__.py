"""The default method: one configuration for every kind of stream. Each idea has a file of its own."""

from contextlib import nullcontext
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from acclimate.engine.network import Network
from acclimate.engine.norms import source_statistics
from acclimate.methods.auto.arbiter import Arbiter
from acclimate.methods.auto.denoising import Denoiser, find_stem
from acclimate.methods.auto.drift import InputDrift
from acclimate.methods.auto.learning import Learning
from acclimate.methods.auto.neighbours import Neighbourhood, Neighbours
from acclimate.methods.auto.order import Order
from acclimate.methods.base import StatisticsMethod
from acclimate.parts.statistics import Statistics
from acclimate.parts.weights import Weights

#: Above the drift of clean images.
_CLEAR_DRIFT = 0.05


class Auto(StatisticsMethod):
    """Five ideas, each used where the model allows it, and each with a switch."""

    name = "auto"
    dense = True
    stream_options = ("use_order",)

    denoise: bool = True
    neighbours: bool = True
    learn: bool = True
    arbitrate: bool = True
    use_order: bool = True
    lr: NonNegativeFloat | None = None

    def setup(self, network: Network) -> None:
        super().setup(network)
        profile, stem = network.profile, find_stem(network)
        self.denoiser = Denoiser(network, stem) if self.denoise and stem is not None else None
        self.memory = Neighbours(network) if self.neighbours and network.batch_norms else None
        self.input_drift = None if self.memory else InputDrift()
        self.learning = Learning(network, self.lr) if self.learn and network.affine_names() else None
        self.arbiter = Arbiter(network.twin()) if self.arbitrate else None
        self.order = None if profile.dense else Order(profile.classes)

    def predict(self, images: Tensor) -> Tensor:
        logits, _ = self._adapted(images)
        return (
            self.arbiter.blend(images, logits, self.statistics.first_layer_drift())
            if self.arbiter
            else logits
        )

    def step(self, images: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.learning is not None and bool(self.learning.balance() > 0)):
            adapted, neighbourhood = self._adapted(images)
        drift = self.statistics.first_layer_drift()
        self.statistics.follow(len(images))
        if self.input_drift:
            self.input_drift.follow(images)
        if self.denoiser:
            self.denoiser.follow()
        logits = self.arbiter.judge(images, adapted.detach(), drift) if self.arbiter else adapted.detach()
        labels = logits.unflatten(0, (len(images), -1)).mean(1).argmax(1)
        if self.order and self.use_order:
            source_share = self.arbiter.source_share if self.arbiter else logits.new_zeros(())
            logits, labels = self.order.follow(logits, source_share)
        if self.learning:
            self.learning.learn(adapted, logits, len(images))
        if self.memory and neighbourhood:
            self.memory.remember(neighbourhood, labels)
        return logits

    def frozen(self) -> tuple[Network, Statistics | None]:
        """Whichever of the two networks is ahead."""
        network = self.network.twin()
        if self._source_share() > 0.5:
            return network, None
        if self.learning:
            Weights(network, self.learning.learner.names).values.copy_(self.learning.learner.values)
        if self.denoiser:
            self.denoiser.fold_into(network)
        return network, self.statistics

    def report(self) -> dict[str, Any]:
        drift, source_share = self.statistics.drift(), self._source_share()
        fallen_back = source_share > 0.5 and drift is not None and drift > _CLEAR_DRIFT
        return {
            "drift": self.input_drift.value() if self.input_drift else drift,
            "adapted_share": 1 - source_share,
            "order_in_use": self.use_order and self.order is not None and bool(self.order.stickiness > 0),
            "alarms": ("fallen back to the source model",) if fallen_back else (),
        }

    def _adapted(self, images: Tensor) -> tuple[Tensor, Neighbourhood | None]:
        neighbourhood = self.memory.around(images, self.statistics) if self.memory else None
        with self.denoiser.applied() if self.denoiser else nullcontext():
            return self.network(images, neighbourhood or source_statistics), neighbourhood

    def _source_share(self) -> float:
        return float(self.arbiter.source_share) if self.arbiter else 0.0
