"""A method's own way back to where it began."""

import torch
from torch import Tensor, nn


class Restart(nn.Module):
    """Remembers a method's state as it is now, so create it last in `setup`. The update count carries on."""

    count: Tensor

    def __init__(self, method: nn.Module) -> None:
        super().__init__()
        state = [t for name, t in method.state_dict().items() if not name.endswith(".updates")]
        self._initial = [(tensor, tensor.clone()) for tensor in state]
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def when(self, condition: Tensor) -> None:
        if condition.is_cpu and not condition:
            return
        for tensor, initial in self._initial:
            tensor.copy_(torch.where(condition, initial, tensor))
        self.count += condition
