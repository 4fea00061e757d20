"""Writing an adapted network back into the user's own class."""

import copy

import torch
from torch import nn

from acclimate.engine import norms
from acclimate.engine.network import Network
from acclimate.errors import AcclimateError
from acclimate.parts.statistics import Statistics


@torch.no_grad()
def freeze(source: nn.Module, network: Network, statistics: Statistics | None) -> nn.Module:
    plain = copy.deepcopy(source)
    state = plain.state_dict()
    for name, module in network.norms.items():
        if norms.is_batch_norm(module) and module.running_mean is None:
            raise AcclimateError(
                f"Layer {name} stores no statistics, so its output would still depend on the batch; "
                "build it with track_running_stats=True, or keep the wrapper."
            )
    homeless = set()
    for name in network.trained:
        value = network.module.get_parameter(name)
        if name in state:
            state[name].copy_(value)
        elif not torch.equal(value, network.source_value(name)):
            homeless.add(name.rpartition(".")[0])

    mean, variance = network.source_moments() if statistics is None else (statistics.mean, statistics.variance)
    for layer in network.batch_norms:
        layer_mean, layer_variance = mean[layer.span], variance[layer.span]
        scale, shift = layer.module.weight, layer.module.bias
        if layer.name in homeless and (scale > 0).all():
            # The layer has no scale and shift of its own, but its statistics can express them.
            deviation = (layer_variance + layer.eps).sqrt() / scale
            layer_mean, layer_variance = layer_mean - shift * deviation, deviation**2 - layer.eps
            homeless.remove(layer.name)
        target = plain.get_submodule(layer.name)
        target.get_buffer("running_mean").copy_(layer_mean)
        target.get_buffer("running_var").copy_(layer_variance)
    if homeless:
        raise AcclimateError(
            f"Layer {min(homeless)} has no scale and shift to hold what was learnt; "
            "build it with affine parameters, or keep the wrapper."
        )
    return plain
