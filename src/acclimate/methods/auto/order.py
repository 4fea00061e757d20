"""Using the order of a stream in which a class tends to persist, as in video."""

import torch
from torch import Tensor, nn

#: Order can change the odds between two classes by at most this factor.
MOST_INFLUENCE = 3000
#: Runs are taken to have been interrupted this often before any is seen, so that influence is earned.
PRIOR_INTERRUPTIONS = 0.25
_HALF_LIFE = 512
_WARM_UP = 32
_MOST_STICKY = 0.985


class Order(nn.Module):
    """A Markov chain that keeps its class with probability `stickiness`, and else draws one at random."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.previous = nn.Buffer(torch.full((classes,), 1 / classes))
        self.belief = nn.Buffer(torch.full((classes,), 1 / classes))
        #: Recent means of p, of p·p, of p·(the previous p), and of the lead of the top logit.
        self.means = nn.Buffer(torch.zeros(classes + 3))
        #: Recent counts of clear images inside runs: those of another class, and all.
        self.interruptions = nn.Buffer(torch.zeros(2))
        self.images = nn.Buffer(torch.zeros(()))
        self.stickiness = nn.Buffer(torch.zeros(()))

    def follow(self, logits: Tensor, source_share: Tensor) -> tuple[Tensor, Tensor]:
        """The logits with the other images' evidence as a prior, and each image's most likely class."""
        p = logits.softmax(1)
        lead = -logits.topk(2).values.diff()
        self._measure_stickiness(p, lead)
        if p.is_cpu and not self.stickiness:
            self.belief.copy_(p[-1])
            return logits, p.argmax(1)
        evidence = (p + 0.2 / p.shape[1]) ** 0.7  # softened, as errors come in runs too
        uniform = torch.full_like(self.belief, 1 / p.shape[1])
        before, belief = self._filter(self.belief, evidence)
        after, _ = self._filter(uniform, evidence.flip(0))
        self.belief.copy_(belief)
        prior = before * after.flip(0)
        inside_run = prior.sum(1) > 0.5
        clear = inside_run & (lead[:, 0] > self.means[-1] - 1e-3)  # a saturated model's leads are all equal
        odds = self._odds_against_interruption(clear, p, prior)
        # On shifted images a clear answer is too often wrong to count as an interruption.
        influence = MOST_INFLUENCE * (odds / MOST_INFLUENCE) ** (2 * source_share).clamp(max=1)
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

    def _odds_against_interruption(self, clear: Tensor, p: Tensor, prior: Tensor) -> Tensor:
        """Few mistakes are as clear as the average answer, so one that defies its run is taken as true."""
        defiant = clear & (p.argmax(1) != prior.argmax(1))
        self.interruptions.mul_(0.5 ** (len(p) / _HALF_LIFE)).add_(torch.stack([defiant, clear]).sum(1))
        seen, chances = self.interruptions
        return (chances / (seen + PRIOR_INTERRUPTIONS)).clamp(1, MOST_INFLUENCE)

    def _measure_stickiness(self, p: Tensor, lead: Tensor) -> None:
        """How much more alike neighbours are than any two images."""
        earlier = torch.cat([self.previous[None], p[:-1]])
        self.previous.copy_(p[-1])
        rows = torch.cat([p, (p * p).sum(1, keepdim=True), (p * earlier).sum(1, keepdim=True), lead], 1)
        self.images.mul_(0.5 ** (len(p) / _HALF_LIFE)).add_(len(p))
        self.means.lerp_(rows.mean(0), len(p) / self.images)
        far, own, near = self.means[:-3].square().sum(), self.means[-3], self.means[-2]
        excess = (near - far) / (own - far).clamp_min(1e-6)
        self.stickiness.copy_((8 * (excess - 0.08)).clamp(0, _MOST_STICKY) * (self.images > _WARM_UP))
