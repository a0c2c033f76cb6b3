"""The command that trains an encoder."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise import engine
from slidewise.cli import options
from slidewise.cli.options import SPEED, TILES, TRAINING, panel
from slidewise.engine.core.settings import DEFAULT_ENCODER, DecoderName, Device, Settings
from slidewise.engine.training import settings
from slidewise.engine.training.data.recipes import Augment, RecipeName
from slidewise.engine.training.settings import Hardware, Training

VIEWS, SRCL = "Views", "SRCL"
OWN = "the method's"

Method = Annotated[settings.MethodName, Argument(metavar="METHOD", help=", ".join(settings.PUBLISHED))]
Recipe = Annotated[RecipeName | None, panel(VIEWS, "The augmentations; H is pathology's.", show_default=OWN)]
Stain = Annotated[float, panel(VIEWS, "Stain jitter: 0.05 is light, 0.2 strong.")]
DeviceOption = Annotated[Device, panel(SPEED, "auto takes a GPU if there is one; torchrun, several.")]
PrecisionOption = Annotated[settings.Precision, panel(SPEED, "auto is mixed on a GPU.")]
DecoderOption = Annotated[DecoderName, panel(SPEED, "auto takes a GPU's if it is right.")]
AugmentOption = Annotated[Augment, panel(SPEED, "auto takes DALI on a GPU if it is right.")]
CompileOption = Annotated[bool, panel(SPEED, "Compile the encoder on a GPU.")]


def train(
    method: Method,
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The run: a folder, new or to be resumed.")],
    encoder: options.StartEncoder = DEFAULT_ENCODER,
    epochs: Annotated[int, panel(TRAINING, "Passes over the tiles.")] = Training.epochs,
    batch: Annotated[int, panel(TRAINING, "Tiles a step, over all processes.")] = Training.batch,
    size: Annotated[int | None, panel(VIEWS, "A view's side in pixels.", show_default="the encoder's")] = None,
    snapshot_every: Annotated[int, panel(TRAINING, "Epochs between snapshots.")] = Training.snapshot_every,
    seed: options.Seed = Training.seed,
    mpp: options.Mpp = Settings.mpp,
    tile: options.Tile = Settings.tile,
    overlap: options.Overlap = Settings.overlap,
    min_tissue: options.MinTissue = Settings.min_tissue,
    masks: options.Masks = None,
    icc: options.Icc = Settings.icc,
    max_tiles: Annotated[int | None, panel(TILES, "A random sample of each slide.", show_default="all")] = None,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
    lr: Annotated[float | None, panel(TRAINING, "The peak learning rate.", show_default=f"{OWN}, by batch")] = None,
    warm_up: Annotated[float | None, panel(TRAINING, "Epochs in which the rate rises.", show_default=OWN)] = None,
    recipe: Recipe = None,
    stain: Stain = Training.stain,
    positives: Annotated[int, panel(SRCL, "Extra positives for each tile (S).")] = Training.positives,
    positives_from: Annotated[
        settings.Positives, panel(SRCL, "The bank's nearest tiles, or those adjacent on the slide.")
    ] = Training.positives_from,
    mining_warm_up: Annotated[float | None, panel(SRCL, "Epochs without them.", show_default="5 in 100")] = None,
    device: DeviceOption = Hardware.device,
    precision: PrecisionOption = Hardware.precision,
    decoder: DecoderOption = Hardware.decoder,
    augment: AugmentOption = Hardware.augment,
    search: Annotated[settings.SearchName, panel(SPEED, "Of SRCL's bank.")] = Hardware.search,
    compile: CompileOption = Hardware.compile,
    checkpoint_every: Annotated[float, panel(SPEED, "Seconds between checkpoints.")] = Hardware.checkpoint_s,
) -> None:
    """Train an encoder without labels, straight from slides or patches. Run it again to resume.

    Example: slidewise train srcl slides/ --encoder resnet18 --out run/
    """
    training = Training(
        *(method, epochs, batch, size, lr, warm_up, recipe, stain),
        *(positives, positives_from, mining_warm_up, snapshot_every, seed),
    )
    tiles = Settings(mpp=mpp, tile=tile, overlap=overlap, min_tissue=min_tissue, icc=icc)
    hardware = Hardware(device, precision, decoder, augment, search, compile, checkpoint_every)
    from slidewise.cli.display import Display, print_run

    with Display() as display:
        run = engine.train(
            *(inputs, out, encoder, training, tiles, hardware),
            slide_mpp=slide_mpp,
            kind=kind,
            masks=masks,
            max_tiles=max_tiles,
            observer=display,
        )
    if os.environ.get("RANK", "0") == "0":
        print_run(run)
    raise Exit(bool(run.failed or run.collapsed))


COMMANDS = (train,)
