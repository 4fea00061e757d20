"""Replaying a method's step as a CUDA graph, which launches all its kernels at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acclimate.engine.network import Runtime
from acclimate.engine.outputs import map_tensors
from acclimate.errors import OptionError
from acclimate.protocol import Method

#: Each graph keeps its activations' memory. Batches of further shapes run without one.
MOST_GRAPHS = 2
_REHEARSALS = 2


def check(method: Method, device: torch.device) -> None:
    # As with the name, a subclass makes its own promise.
    if not vars(type(method)).get("static"):
        raise OptionError(
            f"{method.label} makes choices between its kernels, so a graph cannot hold its step; "
            "leave CUDA graphs off, or use a method such as tent or bot."
        )
    if device.type != "cuda":
        raise OptionError(f"CUDA graphs need a CUDA device, and this is {device}; leave them off.")


def record(run: Callable[[], None], rewind: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that repeats the kernels of `run`, on the same memory. Rehearsals are undone by `rewind`."""
    with torch.cuda.device(device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_REHEARSALS):
                run()
                rewind()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            run()
    return graph.replay


@dataclass
class _Graph:
    images: Tensor
    replay: Callable[[], None]
    logits: Tensor
    output: Any


class Graphs:
    """Stands in for a static method's `step`. `rewind` must restore the state from before the step."""

    def __init__(
        self, step: Callable[[Tensor], Tensor], rewind: Callable[[], None], runtime: Runtime
    ) -> None:
        self._step, self._rewind, self._runtime = step, rewind, runtime
        self._graphs: dict[Any, _Graph] = {}

    def __call__(self, images: Tensor) -> Tensor:
        runtime, call = self._runtime, self._runtime.call
        form = (images.shape, call.images.dtype, call.keyword)
        if call.args or call.kwargs or (form not in self._graphs and len(self._graphs) == MOST_GRAPHS):
            return self._step(images)
        graph = self._graphs[form] = self._graphs.get(form) or self._record(images.clone())
        graph.images.copy_(images)
        graph.replay()
        # Copies, as the next replay writes over these.
        runtime.output = map_tensors(torch.clone, graph.output)
        runtime.images, runtime.logits = images, graph.logits.clone()
        return runtime.logits

    def _record(self, images: Tensor) -> _Graph:
        runtime = self._runtime
        results: list[Any] = []

        def run() -> None:
            runtime.images, runtime.output, runtime.logits = images, None, None
            results[:] = self._step(images).detach(), map_tensors(torch.detach, runtime.output)
            runtime.output = runtime.logits = None

        replay = record(run, self._rewind, runtime.device)
        return _Graph(images, replay, *results)
