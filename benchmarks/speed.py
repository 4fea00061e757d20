"""Throughput beside a plain float32 PyTorch TENT, in one run. Use a quiet machine.

    python benchmarks/speed.py                       # tent and auto on all four networks
    python benchmarks/speed.py --networks cifar --methods all

What a method does, and so costs, depends on its predictions. So the networks are trained ones and the images
real, with Gaussian noise: those under $ACCLIMATE_DATA, and timm's weights from the hub. Contenders take turns
on the same batches, and each ratio is the median over the rounds.
"""

import argparse
import copy
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import acclimate
from acclimate.data.datasets import load_dataset
from acclimate.engine.hardware import has_native_bfloat16
from acclimate.errors import AcclimateError

Step = Callable[[Tensor], Tensor]

#: The model, its weights, its images and the batch size. Paths are under $ACCLIMATE_DATA.
NETWORKS = {
    "cifar": ("cifar-resnet20", "models/cifar10-resnet20.safetensors", "cifar10/test.npz", 128),
    "resnet50": ("timm/resnet50.tv_in1k", None, "photos", 16),
    "vit": ("timm/vit_base_patch16_224.augreg2_in21k_ft_in1k", None, "photos", 8),
    "resnet18": ("timm/resnet18.a1_in1k", None, "photos", 1),
}


def network_and_batches(key: str, device: torch.device) -> tuple[nn.Module, list[Tensor]]:
    data = Path(os.environ["ACCLIMATE_DATA"])
    name, weights, dataset, batch = NETWORKS[key]
    model = acclimate.load_model(name, weights and data / weights)
    images = load_dataset(str(data / dataset))
    chosen = np.random.default_rng(0).permutation(len(images))[: max(8 * batch, 128)]
    noisy = acclimate.corrupt(images.read(chosen, model.preprocessing.resize), "gaussian_noise", severity=2)
    return model.net.to(device), list(
        model.preprocessing.normalise(noisy).contiguous().to(device).split(batch)
    )


def plain_tent(net: nn.Module) -> Step:
    """TENT as one would write it from the paper: float32, the default layout, a stock optimiser."""
    net = copy.deepcopy(net).train().requires_grad_(False)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            layer.requires_grad_()
        if isinstance(layer, nn.BatchNorm2d):
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 2.5e-4, momentum=0.9)

    def step(images: Tensor) -> Tensor:
        logits = net(images)
        (-(logits.softmax(1) * logits.log_softmax(1)).sum(1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return logits

    return step


def seconds_per_call(step: Step, batches: Iterator[Tensor], least: float = 0.7) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < least:
        step(next(batches)).sum().item()  # waits for a GPU
        calls += 1
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--methods", nargs="+", default=["tent", "auto"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    methods = acclimate.list_methods() if args.methods == ["all"] else args.methods
    device = torch.device(args.device)
    print(
        f"PyTorch {torch.__version__} on {device}, {torch.get_num_threads()} threads, "
        f"precision {args.precision}, native bfloat16: {has_native_bfloat16(device)}\n"
    )
    print("| Network | Batch | Method | Images/s | Over plain TENT |\n| --- | --- | --- | --- | --- |")
    for key in args.networks:
        title, *_, batch = NETWORKS[key]
        net, batches = network_and_batches(key, device)
        steps = {"plain TENT": plain_tent(net)}
        for method in methods:
            try:
                steps[method] = acclimate.adapt(net, method, precision=args.precision)
            except AcclimateError as refusal:
                print(f"| {title} | {batch} | {method} | n/a | {refusal} |")
        feeds = {name: itertools.cycle(batches) for name in steps}
        _warm_up, *rounds = (
            {name: seconds_per_call(step, feeds[name]) for name, step in steps.items()}
            for _ in range(1 + args.rounds)
        )
        for name in steps:
            rate = batch / statistics.median(times[name] for times in rounds)
            ratio = statistics.median(times["plain TENT"] / times[name] for times in rounds)
            print(f"| {title} | {batch} | {name} | {rate:.1f} | {ratio:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
