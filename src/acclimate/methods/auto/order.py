"""Using the order of a stream in which a class tends to persist, as in video."""

import torch
from torch import Tensor, nn

#: Order can change the odds between two classes by at most this factor: the first while the source
#: model leads, the second while the adapted one does, since shifted images make a network overconfident.
CLEAN_INFLUENCE, MOST_INFLUENCE = 400, 3000
_HALF_LIFE = 512
_WARM_UP = 32
_MOST_STICKY = 0.985


class Order(nn.Module):
    """A Markov chain that keeps its class with probability `stickiness`, and else draws one at random."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.previous = nn.Buffer(torch.full((classes,), 1 / classes))
        self.belief = nn.Buffer(torch.full((classes,), 1 / classes))
        #: Recent means of p, of p·p and of p·(the previous p).
        self.means = nn.Buffer(torch.zeros(classes + 2))
        self.images = nn.Buffer(torch.zeros(()))
        self.stickiness = nn.Buffer(torch.zeros(()))

    def follow(self, logits: Tensor, source_share: float) -> tuple[Tensor, Tensor]:
        """The logits with the other images' evidence as a prior, and each image's most likely class."""
        p = logits.softmax(1)
        self._measure_stickiness(p)
        if p.is_cpu and not self.stickiness:
            self.belief.copy_(p[-1])
            return logits, p.argmax(1)
        evidence = (p + 0.2 / p.shape[1]) ** 0.7  # softened, as errors come in runs too
        uniform = torch.full_like(self.belief, 1 / p.shape[1])
        before, belief = self._filter(self.belief, evidence)
        after, _ = self._filter(uniform, evidence.flip(0))
        self.belief.copy_(belief)
        prior = before * after.flip(0)
        influence = CLEAN_INFLUENCE**source_share * MOST_INFLUENCE ** (1 - source_share)
        bounded = (prior / prior.amax(1, keepdim=True) * (influence - 1) + 1) / influence
        return logits + bounded.log(), (prior * evidence).argmax(1)

    def _filter(self, belief: Tensor, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's prior from the images before it, and the belief after the last."""
        redraw, priors = (1 - self.stickiness) / len(belief), []
        for row in evidence:
            priors.append(torch.addcmul(redraw, belief, self.stickiness))
            belief = priors[-1] * row
            belief /= belief.sum()
        return torch.stack(priors), belief

    def _measure_stickiness(self, p: Tensor) -> None:
        """How much more alike neighbours are than any two images."""
        earlier = torch.cat([self.previous[None], p[:-1]])
        self.previous.copy_(p[-1])
        rows = torch.cat([p, (p * p).sum(1, keepdim=True), (p * earlier).sum(1, keepdim=True)], 1)
        self.images.mul_(0.5 ** (len(p) / _HALF_LIFE)).add_(len(p))
        self.means.lerp_(rows.mean(0), len(p) / self.images)
        far, own, near = self.means[:-2].square().sum(), self.means[-2], self.means[-1]
        excess = (near - far) / (own - far).clamp_min(1e-6)
        self.stickiness.copy_((8 * (excess - 0.08)).clamp(0, _MOST_STICKY) * (self.images > _WARM_UP))
