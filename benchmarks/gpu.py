"""Check every method and every GPU path against the CPU, then time them.

    ACCLIMATE_DATA=DATA python benchmarks/gpu.py

It ends with status 1 if a check fails. `--device cpu` rehearses the parts that need no GPU.
"""

import argparse
import csv
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from speed import Race
from torch import Tensor
from workloads import Workload

import acclimate
from acclimate.methods import create_method
from acclimate.predict import Settings, predict

#: Share of predictions that must match, as bfloat16 rounds. Random draws also differ between devices.
LEAST_AGREEMENT, LEAST_WITH_DRAWS = 0.9, 0.75
WITH_DRAWS = ("dua", "cotta", "ttt", "ttt++", "cat3")
BATCHES = {"cifar": 128, "resnet50": 64, "vit": 64, "resnet18": 1}
Check = Callable[[], float]


def answers(workload: Workload, method: str, **options: object) -> Tensor:
    model = workload.adapter(method, **options)
    classes = torch.cat([model(images).argmax(1).cpu() for images in workload.batches[:3]])
    assert not model.status.rollbacks, "a step was not finite"
    return classes


def against_cpu(workload: Workload, reference: Workload, method: str, **options: object) -> float:
    expected = answers(reference, method, precision="fp32")
    return float((answers(workload, method, **options) == expected).float().mean())


def through_predict(workload: Workload, **options: bool) -> float:
    columns = []
    with tempfile.TemporaryDirectory() as scratch:
        images, output = Path(scratch, "images.npy"), Path(scratch, "out.csv")
        np.save(images, workload.pixels(256)[0])
        for settings in (Settings("tent", device="cpu"), Settings("tent", device=workload.device, **options)):
            predict(workload.classifier, [images], output, settings)
            with output.open(encoding="utf-8-sig", newline="") as file:
                columns.append([row["label"] for row in csv.DictReader(file)])
    return float(np.mean(np.equal(*columns)))


def checks(device: str, methods: list[str]) -> Iterator[tuple[str, Check]]:
    workload, reference, on_gpu = Workload("cifar", 32, device), Workload("cifar", 32), device != "cpu"
    for method in methods:
        yield method, partial(against_cpu, workload, reference, method)
        if on_gpu and create_method(method).static:
            yield f"{method} with graphs", partial(against_cpu, workload, reference, method, cuda_graphs=True)
    yield "predict", partial(through_predict, workload)
    yield "predict, tuned", partial(through_predict, workload, overlap_transfers=True, cuda_graphs=on_gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--methods", nargs="+", default=acclimate.list_methods())
    parser.add_argument("--networks", nargs="*", choices=BATCHES, default=list(BATCHES))
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; run this where there is one, or rehearse with --device cpu.")

    failed = []
    for name, check in checks(args.device, args.methods):
        try:
            agreement = check()
            verdict = f"{agreement:.0%} of predictions as on the CPU"
        except (RuntimeError, AssertionError) as error:
            agreement, verdict = 0, repr(error)
        if agreement < (LEAST_WITH_DRAWS if name in WITH_DRAWS else LEAST_AGREEMENT):
            failed.append(name)
        print(f"{name}: {verdict}", flush=True)

    race = Race(args.device, rounds=5)
    for network in args.networks:
        workload = Workload(network, BATCHES[network], args.device)
        for method in args.methods if network == "cifar" else ("tent", "auto"):
            if method not in failed:
                race.run(workload, method)
            if (
                args.device != "cpu"
                and create_method(method).static
                and f"{method} with graphs" not in failed
            ):
                race.run(workload, method, cuda_graphs=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
