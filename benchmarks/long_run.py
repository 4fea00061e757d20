"""Error and memory, cycle by cycle, over a long stream of recurring corruptions with no reset (Linux).

    ACCLIMATE_DATA=DATA python benchmarks/long_run.py

DATA is a stored gauntlet. A cycle is its 15 corruptions in turn, with the same images of each in a new order.
"""

import argparse
import os
import resource
from pathlib import Path

import numpy as np

import acclimate
from acclimate.data.corruptions import CORRUPTIONS
from acclimate.data.datasets import load_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--cycles", type=int, default=14)
    args = parser.parse_args()
    data = Path(os.environ["ACCLIMATE_DATA"])
    classifier = acclimate.load_model("cifar-resnet20", data / "models/cifar10-resnet20.safetensors")
    shifts = [load_dataset(str(data / f"gauntlet/{k:02}-{name}.npz")) for k, name in enumerate(CORRUPTIONS)]
    model, random = acclimate.adapt(classifier.net, args.method), np.random.default_rng(0)

    print("| Cycle | Images | Error (%) | Rollbacks | Peak memory (MB) |\n|" + " ---: |" * 5)
    for cycle in range(1, args.cycles + 1):
        wrong = []
        for shift in shifts:
            for rows in np.split(random.permutation(len(shift)), range(64, len(shift), 64)):
                logits = model(classifier.preprocessing.normalise(shift.read(rows)))
                wrong.extend(logits.argmax(1).numpy() != shift.labels[rows])
        status, peak = model.status, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        row = (
            f"{cycle} | {status.images_seen:,} | {100 * np.mean(wrong):.1f} | {status.rollbacks} | {peak:.0f}"
        )
        print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
