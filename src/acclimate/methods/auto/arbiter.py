"""Deciding, without labels, how much to trust the adapted network against the source."""

import torch
from torch import Tensor, nn

from acclimate.engine.network import Network
from acclimate.parts.losses import entropy

_HALF_LIFE = 64
#: Below this share the source does not vote, and sees only every `_SAMPLE`th image.
_NEGLIGIBLE, _SAMPLE = 0.05, 4


class Arbiter(nn.Module):
    """The adapted network leads when it is the more certain, or when the two disagree a lot.

    Certainty alone is not enough: on noise the source is confidently wrong.
    """

    def __init__(self, source: Network) -> None:
        super().__init__()
        self._source = source
        #: Recent sums of the adapted entropy, the source's entropy, their agreement, and the images counted.
        self.sums = nn.Buffer(torch.zeros(4))

    def judge(self, images: Tensor, adapted: Tensor) -> Tensor:
        """The blend of the two networks' logits, after which the batch counts as evidence."""
        logits, sums = self._compare(images, adapted, _SAMPLE if self._source_is_behind() else 1)
        self.sums.copy_(sums)
        return logits

    def blend(self, images: Tensor, adapted: Tensor) -> Tensor:
        """The same, without a trace. Every image is compared, so that their order cannot matter."""
        return self._compare(images, adapted, 1)[0]

    @staticmethod
    def source_share(sums: Tensor) -> Tensor:
        adapted, source, agreement = sums[:3] / sums[3].clamp_min(1e-6)
        share = (8 * ((adapted + 1e-4) / (source + 1e-4)).log() + 7 * (agreement - 0.75)).sigmoid()
        return torch.where(sums[3] > 0, share, 1.0)

    def _source_is_behind(self) -> bool:
        return bool(self.source_share(self.sums) < _NEGLIGIBLE)

    def _compare(self, images: Tensor, adapted: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        source = self._source(images[::stride])
        sample = adapted.unflatten(0, (len(images), -1))[::stride].flatten(0, 1)
        agreement = (sample.argmax(1) == source.argmax(1)).float()
        rows = torch.stack([entropy(sample), entropy(source), agreement, torch.ones_like(agreement)])
        sums = self.sums * 0.5 ** (len(images) / _HALF_LIFE) + rows.mean(1) * len(images)
        return adapted.lerp(source, self.source_share(sums)) if len(source) == len(adapted) else adapted, sums
