"""Time CAT³'s alignment at 2,048 features, 100 classes and a queue of 4,096, beside a ResNet-50 step.

The step is one float32 forward and backward pass of the CIFAR ResNet-50, the cheapest that CAT³ is published
on. It is timed on a small batch and scaled to 256. Times are CPU times on one thread; memory needs Linux.
The exit code is 1 if the alignment takes over 20% of the step, or over 1 GB with its summary and queue.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from acclimate.models import new_model
from acclimate.parts.moments import Alignment, FeatureQueue, Summary

FEATURES, CLASSES, QUEUE, BATCH = 2048, 100, 4096, 256


def seconds(work: Callable[[], None]) -> float:
    """The faster of two runs, after one to warm up."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times[1:])


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def alignment_cost(class_shares: torch.Tensor) -> tuple[float, float]:
    """Seconds for the loss and its gradient, and the rise in peak resident memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    summary = Summary(CLASSES, FEATURES)
    summary.counts.fill_(500)
    summary.axes.normal_(std=FEATURES**-0.5)
    alignment, queue = Alignment(summary), FeatureQueue(QUEUE - BATCH, FEATURES)
    queue.features.normal_()
    queue.labels.copy_(class_shares.multinomial(QUEUE - BATCH, replacement=True))
    features = torch.randn(BATCH, FEATURES, requires_grad=True)

    def align() -> None:
        pooled = queue.push(features, class_shares.multinomial(BATCH, replacement=True), QUEUE)
        _, mean_gaps, covariance_gaps = alignment.distances(*pooled)
        torch.autograd.grad((mean_gaps + covariance_gaps).sum(), features)

    return seconds(align), megabytes("VmHWM") - before


def step_seconds(batch: int) -> float:
    net = new_model("cifar-resnet50", [str(label) for label in range(CLASSES)]).net.train()
    net.to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    return seconds(lambda: net(images).logsumexp(1).mean().backward()) * BATCH / batch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16, help="the batch that the step is timed on")
    batch = parser.parse_args().batch
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shares = {"balanced": torch.ones(CLASSES), "long-tailed": 1 / torch.arange(1.0, CLASSES + 1)}
    costs = {name: alignment_cost(share) for name, share in shares.items()}
    step = step_seconds(batch)
    print(f"ResNet-50 step at batch {BATCH}: {step:.1f} s (scaled from batch {batch})")
    for name, (taken, memory) in costs.items():
        print(f"Alignment, {name} classes: {taken:.2f} s, {taken / step:.1%} of the step, {memory:.0f} MB")
    return int(any(taken > 0.2 * step or memory > 1000 for taken, memory in costs.values()))


if __name__ == "__main__":
    sys.exit(main())
