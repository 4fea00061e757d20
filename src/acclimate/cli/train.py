"""`acclimate train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from acclimate.cli.common import console, error_console, printable, progress


def train(
    architecture: Annotated[str, Argument(help="An architecture, or a checkpoint to train further.")],
    dataset: Annotated[str, Argument(help="A dataset's name, an .npz file or a folder of class folders.")],
    output: Annotated[Path, Option("--output", "-o", help="The checkpoint to write (.safetensors).")],
    method: Annotated[
        str | None, Option(help="Add the heads and summaries that cat3, ttt++ or ttt needs.")
    ] = None,
    weights: Annotated[Path | None, Option(help="Start from these trained weights.")] = None,
    pretrained: Annotated[
        bool, Option("--pretrained", help="Start from the weights published under the model's name.")
    ] = False,
    epochs: Annotated[int, Option(min=1, help="Passes over the images.")] = 20,
    batch_size: Annotated[int, Option(min=2, help="Images per update, over all workers.")] = 128,
    lr: Annotated[
        float | None, Option(help="Peak learning rate.", show_default="0.2, or 0.05 from trained weights")
    ] = None,
    weight_decay: Annotated[float, Option(min=0, help="Applies to weights, not to biases or scales.")] = 5e-4,
    flip: Annotated[
        bool | None,
        Option(help="Mirror half the images.", show_default="unless the classes are named 0 to 9"),
    ] = None,
    limit: Annotated[int | None, Option(min=2, help="Use only this many images, drawn at random.")] = None,
    seed: Annotated[int, Option(min=0, help="Sets the initial weights, order and augmentation.")] = 0,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU if any")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what is at the output.")] = False,
    save_every: Annotated[
        float, Option(min=0, help="Seconds between the snapshots that allow resuming.")
    ] = 30,
) -> None:
    """Train a source model. If it is interrupted, run the same command again."""
    from acclimate.training.loop import Step
    from acclimate.training.trainer import train as train_model

    losses: list[float] = []
    with progress() as bars:
        task = bars.add_task("Training", total=None)

        def show(step: Step) -> None:
            losses.append(step.loss)
            bars.update(task, completed=step.done, total=step.total)
            epoch, rest = divmod(step.done, step.total // epochs)
            if rest == 0:
                error_console.print(f"Epoch {epoch}/{epochs}: loss {sum(losses) / len(losses):.3f}")
                losses.clear()

        train_model(
            architecture,
            dataset,
            output,
            method=method,
            weights=weights,
            pretrained=pretrained,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            weight_decay=weight_decay,
            flip=flip,
            limit=limit,
            seed=seed,
            device=device,
            overwrite=overwrite,
            save_every=save_every,
            on_step=show,
        )
    if os.environ.get("RANK", "0") == "0":
        console.print(f"The trained model is in {printable(str(output))}", soft_wrap=True)
