"""One method at work on one network: the guarded step, and nothing about files or threads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acclimate.engine.guards import Snapshot, all_finite, state_of
from acclimate.engine.network import Network, Runtime
from acclimate.engine.outputs import Call, logits_of, with_logits
from acclimate.engine.profile import Profile
from acclimate.errors import AcclimateError
from acclimate.protocol import Method


class Session:
    def __init__(self, method: Method, runtime: Runtime, profile: Profile) -> None:
        if profile.dense and not method.dense:
            raise AcclimateError(
                f"{method.label} does not support segmentation (logits with a spatial shape); "
                "use auto, norm, tent or bot."
            )
        self.method = method
        self.runtime = runtime
        self.network = Network(runtime, profile)
        with runtime.device:
            method.setup(self.network)
        self._snapshot = Snapshot(method)

    def begin(self, call: Call) -> Tensor:
        """Make `call` the one in progress, and return its images as a method takes them."""
        self.runtime.call, self.runtime.output = call.to(self.runtime.device), None
        return self.runtime.call.images.float()

    def attempt(self, change: Callable[[], Tensor | None]) -> tuple[bool, Tensor | None]:
        """Run `change` as a transaction. Returns whether it was kept, and its result."""
        self._snapshot.take()
        kept = False
        try:
            result = change()
            kept = all_finite([*([] if result is None else [result]), *state_of(self.method).values()])
        finally:
            if not kept:
                self._snapshot.restore()
        return kept, result

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        logits = self.method.predict(images)
        return logits if all_finite([logits]) else self.network.twin()(images)

    def finish(self, logits: Tensor) -> Any:
        """`logits` in the form of the model's own output."""
        output, self.runtime.output = self.runtime.output, None
        if self.runtime.exact:
            return output
        logits = logits.detach()
        if self.network.profile.returns_probabilities:
            logits = logits.softmax(1)
        _, classes, *plane = logits_of(output).shape
        return with_logits(output, logits.reshape(-1, *plane, classes).movedim(-1, 1).contiguous())
