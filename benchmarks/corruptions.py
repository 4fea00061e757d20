"""Time each corruption on CIFAR-10, and compare ResNet-20's error with that under the official generator.

ACCLIMATE_DATA must hold cifar10/test.npz, models/cifar10-resnet20.safetensors and gauntlet/source-error.csv.
The exit code is 1 if an error is more than 2 points from the official generator's.
"""

import argparse
import csv
import os
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from acclimate.data.corruptions import corrupt
from acclimate.data.datasets import load_dataset
from acclimate.models import Classifier, load_model

TOLERANCE = 2.0


@torch.inference_mode()
def error_percent(model: Classifier, images: np.ndarray, labels: np.ndarray) -> float:
    batches = (model.preprocessing.normalise(batch) for batch in np.array_split(images, len(images) // 50))
    logits = torch.cat([model.net(batch.contiguous(memory_format=torch.channels_last)) for batch in batches])
    return 100 * float(np.mean(logits.argmax(1).numpy() != labels))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corruptions", nargs="*", help="all 19 by default")
    chosen = parser.parse_args().corruptions
    if "ACCLIMATE_DATA" not in os.environ:
        parser.error("set ACCLIMATE_DATA")
    root = Path(os.environ["ACCLIMATE_DATA"])
    with (root / "gauntlet/source-error.csv").open() as file:
        official = {row["corruption"]: float(row["error_percent"]) for row in csv.DictReader(file)}
    dataset = load_dataset(root / "cifar10/test.npz")
    clean = dataset.read(slice(None))
    model = load_model("cifar-resnet20", root / "models/cifar10-resnet20.safetensors")
    model.net.to(memory_format=torch.channels_last)
    cv2.setNumThreads(1)

    print("| Corruption | CPU seconds | Error % | Official generator % | Difference |")
    print("| --- | ---: | ---: | ---: | ---: |")
    total = worst = 0.0
    for name in chosen or official:
        start = time.process_time()
        images = corrupt(clean, name, severity=5, seed=0)
        seconds = time.process_time() - start
        error = error_percent(model, images, dataset.labels)
        gap = error - official[name]
        total, worst = total + seconds, max(worst, abs(gap))
        print(f"| `{name}` | {seconds:.2f} | {error:.2f} | {official[name]:.2f} | {gap:+z.2f} |", flush=True)
    print(f"\n{total:.1f} CPU seconds in all; the largest difference is {worst:.2f} points.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
