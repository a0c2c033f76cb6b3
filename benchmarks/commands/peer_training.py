"""lightly, and plain torch scripts on our networks: the same steps, batches and images to score, and no report."""

import random
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler, random_split
from torchvision import transforms

from benchmarks import training
from benchmarks.commands.peers import image_folder

SCORED = 0.36  # the share of images that `finetune` holds out for val and test
WINDOW, MARGIN = 1024, 64
LAST: Any = {"memory_format": torch.channels_last}


def train(given: Path, out: Path, batch: int, size: int, **_: Any) -> None:
    steps = len(list(given.glob("*/*.png"))) // batch - training.WARM_UP
    training.lightly(str(given), steps, batch, size, workers=1, channels_last=True)


def views(given: Path, out: Path, rows: int = 6, draws: int = 3) -> None:
    """Tiles from the middle of random slides. It looks for no tissue."""
    from lightly.transforms import SimCLRTransform
    from openslide import OpenSlide

    augment, pictures = SimCLRTransform(224, normalize=None), []
    for path in random.choices(sorted(given.glob("*.svs")), k=rows):
        with OpenSlide(path) as slide:
            tile = slide.read_region([side // 2 for side in slide.dimensions], 0, (256, 256)).convert("RGB")
        pictures += [transforms.functional.to_tensor(tile.resize((224, 224)))]
        pictures += [view for _ in range(draws) for view in augment(tile)]
    torchvision.utils.save_image(pictures, out.with_suffix(".png"), nrow=1 + 2 * draws)


def fit(model: Any, losses: Iterable[torch.Tensor], out: Path) -> None:
    optimiser = torch.optim.AdamW(model.train().requires_grad_().to(**LAST).parameters(), 1e-3, fused=True)
    for loss in losses:
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.save(model.eval().state_dict(), out)


def classify(given: Path, out: Path, steps: int, batch: int, **_: Any) -> None:
    images = image_folder(given, transforms.RandomHorizontalFlip())
    model, loss = torchvision.models.resnet18(num_classes=len(images.classes)), torch.nn.functional.cross_entropy
    learnt, scored = random_split(images, [1 - SCORED, SCORED])
    batches = DataLoader(learnt, batch, sampler=RandomSampler(learnt, True, steps * batch))
    fit(model, (loss(model(x.contiguous(**LAST)), y) for x, y in batches), out)
    with torch.inference_mode():
        print(sum((model(x.contiguous(**LAST)).argmax(1) == y).sum() for x, y in DataLoader(scored, 8)))


def as_batch(images: Iterable[np.ndarray]) -> torch.Tensor:
    """Padded to a multiple of 32."""
    x = torch.from_numpy(np.stack(list(images))).permute(0, 3, 1, 2) / 64 - 2
    return torch.nn.functional.pad(x, (0, -x.shape[3] % 32, 0, -x.shape[2] % 32))


def on_masks(model: Any, loss: Callable[..., Any], given: Path, out: Path, steps: int, batch: int, crop: int) -> None:
    names = sorted(path.name for path in (given / "images").iterdir())
    pairs = [[np.asarray(Image.open(given / kind / name)) for kind in ("images", "masks")] for name in names]
    scored = round(SCORED * len(pairs))

    def draw() -> list[np.ndarray]:
        image, mask = random.choice(pairs[scored:])
        y, x = (random.randrange(side - crop) for side in mask.shape)
        return [each[y : y + crop, x : x + crop] for each in (image, mask)]

    batches = (zip(*(draw() for _ in range(batch)), strict=True) for _ in range(steps))
    fit(model, (loss(as_batch(images), np.stack(masks) > 0) for images, masks in batches), out)
    with torch.inference_mode():
        for image, _ in pairs[:scored]:
            model(as_batch([image]))


def network(kind: Callable[..., Any]) -> Any:
    import timm

    return kind(timm.create_model("resnet18", num_classes=0), "resnet18")


def segment(given: Path, out: Path, steps: int, batch: int, crop: int, **_: Any) -> None:
    from slidewise.probes.dense.unet import UNet, bce_and_dice

    model = network(UNet)
    on_masks(model, lambda x, y: bce_and_dice(model(x), torch.from_numpy(y).float()), given, out, steps, batch, crop)


def detect(given: Path, out: Path, steps: int, batch: int, crop: int, **_: Any) -> None:
    from scipy import ndimage

    from slidewise.probes.dense.detector import Detector

    def target(mask: np.ndarray) -> dict[str, torch.Tensor]:
        boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(ndimage.label(mask)[0])]
        return {"boxes": torch.tensor(boxes).float().reshape(-1, 4), "labels": torch.ones(len(boxes), dtype=torch.long)}

    model = network(partial(Detector, classes=1, anchor_px=16))
    on_masks(model, lambda x, y: sum(model(x, list(map(target, y))).values()), given, out, steps, batch, crop)


def predict(given: Path, out: Path) -> None:
    """Overlapping windows, pasted into one mask."""
    from openslide import OpenSlide

    from slidewise.probes.dense.unet import UNet

    model, stride = network(UNet).eval().to(**LAST), WINDOW - 2 * MARGIN
    with OpenSlide(given / "slides/0.svs") as slide, torch.inference_mode():
        (width, height), mask = slide.dimensions, Image.new("1", slide.dimensions)
        for y in range(0, height, stride):
            for x in range(0, width, stride):
                size = [min(stride, left) + 2 * MARGIN for left in (width - x, height - y)]
                window = slide.read_region((x - MARGIN, y - MARGIN), 0, size).convert("RGB")
                found = model(as_batch([np.asarray(window)]))[0, MARGIN:-MARGIN, MARGIN:-MARGIN] > 0
                mask.paste(Image.fromarray(found.numpy()), (x, y))
    mask.save(out.with_suffix(".png"))
