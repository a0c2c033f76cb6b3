"""The baseline of `slidewise train`: Pillow in a DataLoader over patch files, and an eager mixed-precision step.

It has every usual aid: all cores, pinned uint8 that is normalised on the card, channels-last, cuDNN's search and a
fused optimiser. Its networks, heads and losses are ours, so that both do the same work.
"""

import random
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms as T

from slidewise.engine import Hardware, Training
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.data.recipes import View
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.start import load_start
from slidewise.engine.training.runs.trainer import Trainer, build_method

# A worker makes an eighth of a batch at a time. With whole ones, a short run would time only what lay ready.
PARTS, PREFETCH = 8, 2


def in_pillow(view: View) -> T.Compose:
    def turn(image: Image.Image) -> Image.Image:
        return image.rotate(90 * random.randrange(4))

    def blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(*view.sigma)))

    probabilities = [
        (T.RandomResizedCrop(view.size, view.area) if view.area[0] < 1 else T.Resize(view.size), 1),
        (T.functional.hflip, view.flip_p),
        (turn, view.turns),
        (T.ColorJitter(*view.jitter), view.jitter_p),
        (T.ColorJitter(hue=view.hsv[0], saturation=view.hsv[1]), any(view.hsv)),
        (T.Grayscale(3), view.grey_p),
        (blur, view.blur_p),
        (T.RandomSolarize(128, 1), view.solarise_p),
    ]
    return T.Compose([*(T.RandomApply([step], float(p)) for step, p in probabilities if p), T.PILToTensor()])


class Patches(Dataset):
    def __init__(self, folder: Path, views: Sequence[View]) -> None:
        self.files, self.transforms = sorted(folder.iterdir()), list(map(in_pillow, views))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, number: int) -> tuple:
        image = Image.open(self.files[number]).convert("RGB")
        return number, *(transform(image) for transform in self.transforms)


def time_steps(patches: Path, encoder: str, training: Training, tiles: int, device: str, steps: int) -> dict:
    """After a warm-up that uses up what the workers made meanwhile. Queues and banks are sized for `tiles`."""
    (start, views), workers, driver = load_start(encoder, training), usable_cores(), torch.get_device_module(device)
    dataset, warm_up = Patches(patches, views), 2 + workers * PREFETCH // PARTS
    sampler = RandomSampler(dataset, num_samples=2 * (warm_up + steps) * training.batch)
    options = {"num_workers": workers, "prefetch_factor": PREFETCH, "pin_memory": device == "cuda"}
    loader = iter(DataLoader(dataset, training.batch // PARTS, sampler=sampler, **options))
    trainer = Trainer(build_method(start, Schedule(training, tiles)), torch.device(device), Hardware(compile=False))
    mean, std = (255 * torch.tensor(each, device=device).view(3, 1, 1) for each in (start.mean, start.std))
    for step in range(warm_up + steps):
        if step == warm_up:
            driver.synchronize()
            began, waited = time.perf_counter(), 0.0
        asked, parts = time.perf_counter(), list(islice(loader, PARTS))
        if step >= warm_up:
            waited += time.perf_counter() - asked
        ids, *pixels = (torch.cat([p.to(device, non_blocking=True) for p in each]) for each in zip(*parts, strict=True))
        images = [((each.contiguous(memory_format=torch.channels_last) - mean) / std) for each in pixels]
        loss = trainer.step(ViewBatch(ids, [each.to(trainer.dtype) for each in images]), step)["loss"]
    driver.synchronize()
    seconds = time.perf_counter() - began
    rates = {"step_s": seconds / steps, "tiles_per_s": steps * training.batch / seconds}
    return rates | {"waiting": waited / seconds, "workers": workers, "loss": float(loss)}
