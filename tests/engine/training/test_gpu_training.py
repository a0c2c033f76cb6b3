"""What training and the probes must do on a GPU, beyond the GPU tests that lie beside their CPU twins."""

import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from conftest import DEVICES, QUICK_ENCODER, needs
from torch._subclasses import FakeTensorMode
from training_parts import a_few_steps, noise_batch, toy_method

from slidewise.engine import Hardware, Settings, Training, train
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.data.recipes import plain, recipe
from slidewise.engine.training.methods import METHODS
from slidewise.engine.training.optimisers import make_optimiser
from slidewise.engine.training.runs.trainer import Trainer
from slidewise.kernels import onednn
from slidewise.probes.dense.model import ModelSpec, TaskModel
from slidewise.probes.search import quantiser

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
EAGER = Hardware(search="torch", compile=False)
pytestmark = pytest.mark.usefixtures("narrow_heads")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, kidney):
    return open_corpus(write_svs(tmp_path_factory.mktemp("slide") / "a.svs", kidney, 0.5), Settings(tile=32))


@pytest.mark.parametrize("method", METHODS)
def test_no_loss_or_update_reads_a_value_back(method):
    """Fake tensors have no values, so whatever would wait for a GPU raises."""
    built, batch = toy_method(method, search="torch"), noise_batch(method, 0)
    onednn.is_usable()  # its trial needs real values, and its verdict is kept for the whole process
    with FakeTensorMode(allow_non_fake_inputs=True):
        (loss := built(batch, 15)).backward()
        built.before_update(15)
        built.after_update(15)
    assert loss.shape == () and all(gauge.shape == () for gauge in built.metrics.values())


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_no_step_waits_for_the_gpu(method):
    trainer, batch = Trainer(toy_method(method), GPU, EAGER), noise_batch(method, 0, device=GPU)
    trainer.step(batch, 14)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = trainer.step(batch, 15)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gauge.is_cuda and gauge.isfinite() for gauge in metrics.values())


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_gives_the_gradients_of_a_cpu(method):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours, expected = (torch.cat(a_few_steps(method, device)[1]) for device in ("cuda", "cpu"))
    assert (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["simclr", "moco-v2", "srcl"])
def test_a_first_step_that_overflows_in_float16_leaves_no_trace(method, device):
    def weight_after(*factors):
        torch.manual_seed(0)
        layer, scaler = torch.nn.Linear(64, 64).to(device), torch.amp.GradScaler(torch.device(device).type)
        optimiser = make_optimiser(layer, Training(method))
        for factor in factors:
            optimiser.zero_grad()
            scaler.scale(factor * sum(weight.square().sum() for weight in layer.parameters())).backward()
            torch.full_like(layer.weight, torch.nan)  # what freed memory may hold
            scaler.step(optimiser)
            scaler.update()
        return layer.weight

    assert torch.equal(weight_after(torch.inf, 1), weight_after(1))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["swav", "moco-v2", "dino"])
def test_float16_trains_with_each_optimiser(method, corpus, tmp_path):
    training = Training(method, epochs=1, batch=len(corpus) // 16, size=32)
    hardware = Hardware(device="cuda", precision="float16", compile=False)
    run = train(corpus, tmp_path, QUICK_ENCODER, training, hardware=hardware)
    before, after = (load_encoder(run.snapshots[epoch]).module.parameters() for epoch in (0, 1))
    assert not all(map(torch.equal, before, after))  # and the run would have stopped, had they not been finite


SIGNALLED = f"""
import os, signal, sys
from slidewise.engine import Hardware, Settings, Training, train
from slidewise.engine.training.runs.trainer import Trainer

def step(self, batch, number, step=Trainer.step):
    if number == 1 and os.environ["RANK"] == "1":
        signal.raise_signal(signal.SIGTERM)
    return step(self, batch, number)

Trainer.step = step
training = Training("simclr", batch=8, size=32)
train(*sys.argv[1:], "{QUICK_ENCODER}", training, Settings(tile=64), Hardware(device="cpu"))
"""


@pytest.mark.slow
def test_a_signal_that_one_process_sees_first_still_leaves_a_checkpoint(empty_network, corpus, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = ["--no-python", sys.executable, "-c", SIGNALLED, corpus.sources[0].path, str(tmp_path)]
    with empty_network.job([*launcher, "--master-port=29500", *script]) as process:
        _, errors = process.communicate()
    assert (tmp_path / "checkpoint.pt").exists(), errors
    assert torch.load(tmp_path / "checkpoint.pt")["done"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("decoder", "module"), [("cpu", "triton"), ("nvimgcodec", "nvidia.nvimgcodec")])
def test_batches_made_ahead_on_many_streams_are_the_cpus(corpus, decoder, module):
    """The card is kept busy, so that a batch is still unread when the feed could reuse its memory."""
    needs(module)
    views, square = [recipe("srcl", 40)[0], plain(32)], torch.randn(4096, 4096, device=GPU)

    def epoch(device, decoder):
        options = {"mean": (0, 0, 0), "std": (1 / 255,) * 3, "batch": 8, "seed": 0, "augment": "torch", "neighbours": 2}
        with Feed(corpus, views, **options, device=device, decoder=decoder, threads=8) as feed:
            for batch in islice(feed.batches(0), 40):
                square @ square
                yield torch.cat([each.flatten(1) for each in (*batch.views, batch.neighbours)], 1)

    off = (torch.cat(list(epoch(GPU, decoder))).cpu() - torch.cat(list(epoch(CPU, "cpu")))).abs()
    assert off.max() < 0.1 if decoder == "cpu" else off.mean(1).max() < 1.5


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["classify", "detect", "segment"])
def test_a_fine_tuned_model_predicts_in_true_float32(task, kidney):
    """cuDNN's default, TF32, would be off by about a thousandth."""
    torch.manual_seed(0)
    start, outputs = load_encoder("resnet18@random"), []
    model = TaskModel(ModelSpec(task, ("a",), replace(start.preset, width=start.width), None, 16), start.module).eval()
    watched = model.network.rpn.head if task == "detect" else model.network
    watched.register_forward_hook(lambda _, __, found: outputs.append(found[1][0] if task == "detect" else found))
    with torch.no_grad():
        for device in (CPU, GPU):
            model.on(device)(model.images(kidney[None, 640:896, 640:896].copy()))
    assert (outputs[1].cpu() - outputs[0]).norm() < 1e-4 * outputs[0].norm()


@pytest.mark.parametrize("device", DEVICES)
def test_the_index_finds_its_lists_without_faiss(device):
    rng = np.random.default_rng(0)
    clusters = np.arange(3000) % 20
    rows = 10 * rng.standard_normal((20, 48))[clusters] + rng.standard_normal((3000, 48))
    on_device = torch.tensor(rows, dtype=torch.float32, device=device)
    centres = quantiser._k_means(on_device, 20)
    assert np.array_equal(quantiser.nearest(on_device, centres).cpu(), clusters)
    np.testing.assert_allclose(centres.cpu(), [rows[clusters == n].mean(0) for n in range(20)], atol=1e-3)
    variances = (on_device @ quantiser._principal_axes(on_device).T).var(0).cpu()
    np.testing.assert_allclose(variances, np.linalg.eigvalsh(np.cov(rows.T))[::-1], rtol=1e-2)
