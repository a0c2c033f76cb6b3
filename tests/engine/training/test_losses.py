"""Each method's loss and gradients, against lightly's and against values worked by hand."""

import copy
import math

import pytest
import torch
from conftest import needs
from torch.nn.functional import normalize
from training_parts import assert_same_loss, noise_batch, toy_method

from slidewise.engine.training import losses
from slidewise.engine.training.fast import accelerate
from slidewise.engine.training.memory_bank import MemoryBank
from slidewise.engine.training.optimisers import Lars, apply_schedule, make_optimiser
from slidewise.engine.training.settings import Training
from slidewise.kernels.topk import choose_search

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("narrow_heads")


@pytest.fixture(scope="module")
def lightly():
    return needs("lightly.loss")


def outputs(method, views):
    return [method.online.predict(method.online(view)) for view in views], [method.target(view) for view in views]


def test_simclr(lightly):
    method, batch = toy_method("simclr"), noise_batch("simclr", 0)
    assert_same_loss(method, method(batch, 0), lightly.NTXentLoss(0.1)(*map(method.online, batch.views)))


def with_bank(lightly, queue):
    loss = lightly.NTXentLoss(0.2, memory_bank_size=tuple(queue.rows.shape))
    loss.memory_bank.bank.copy_(queue.rows)
    return loss


def test_moco_v2(lightly):
    method, batch = toy_method("moco-v2"), noise_batch("moco-v2", 0)
    theirs = with_bank(lightly, method.queue)(method.online(batch.views[0]), method.target(batch.views[1]))
    assert_same_loss(method, method(batch, 0), theirs)


def test_moby(lightly):
    method, batch = toy_method("moby"), noise_batch("moby", 0)
    (q1, q2), (k1, k2) = outputs(method, batch.views)
    theirs = with_bank(lightly, method.queues[0])(q1, k2) + with_bank(lightly, method.queues[1])(q2, k1)
    assert_same_loss(method, method(batch, 0), theirs)


@pytest.mark.parametrize("step", [0, 15])
def test_swav_before_and_with_its_queue(lightly, step):
    method, batch = toy_method("swav"), noise_batch("swav", 0)
    scores = [normalize(crop) @ method.prototypes.T for crop in method.online.of_crops(batch.views)]
    queued = [queue.rows @ method.prototypes.T for queue in method.queues] if step else None
    assert [len(scores), len(method.prototypes)] == [8, 3000]
    assert_same_loss(method, method(batch, step), lightly.SwaVLoss(0.1, 3, 0.05)(scores[:2], scores[2:], queued))


def test_sinkhorn_ignores_the_rows_that_do_not_count():
    scores = torch.rand(10, 6, generator=torch.Generator().manual_seed(0))
    codes = losses.sinkhorn(scores, torch.arange(10) < 7)
    torch.testing.assert_close(codes[:7], losses.sinkhorn(scores[:7], torch.ones(7, dtype=torch.bool)))


def test_barlow_twins(lightly):
    method, batch = toy_method("barlow-twins"), noise_batch("barlow-twins", 0)
    assert_same_loss(
        method, method(batch, 0), 0.024 * lightly.BarlowTwinsLoss(0.0051)(*map(method.online, batch.views))
    )


def test_byol(lightly):
    method, batch, cosine = toy_method("byol"), noise_batch("byol", 0), lightly.NegativeCosineSimilarity()
    (q1, q2), (k1, k2) = outputs(method, batch.views)
    assert_same_loss(method, method(batch, 0), (2 + 2 * cosine(q1, k2)) + (2 + 2 * cosine(q2, k1)))


def test_simsiam(lightly):
    method, batch, cosine = toy_method("simsiam"), noise_batch("simsiam", 0), lightly.NegativeCosineSimilarity()
    z1, z2 = map(method.online, batch.views)
    q1, q2 = map(method.online.predict, (z1, z2))
    assert_same_loss(method, method(batch, 0), (cosine(q1, z2.detach()) + cosine(q2, z1.detach())) / 2)


def test_dino_and_its_moving_centre(lightly):
    method, theirs = toy_method("dino"), lightly.DINOLoss(512, warmup_teacher_temp_epochs=0)
    for step in range(2):
        views = (batch := noise_batch("dino", step)).views
        expected = theirs([method.target(view) for view in views[:2]], [method.online(view) for view in views])
        assert_same_loss(method, method(batch, step), expected)
    assert len(views) == 10 and method.centre.abs().max() > 0


def test_moco_v3_and_srcl_by_hand():
    """At a temperature of 1, each query scores e with its key, and 1 with the other image's."""
    rows, extras = torch.eye(2), torch.tensor([[[0.6, 0.8], [1.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]]])
    assert losses.batch_info_nce(rows, rows, 1).item() == pytest.approx(math.log(1 + 1 / math.e))
    present = torch.tensor([[True, False], [True, True]])
    sums = math.e + math.exp(0.6), math.e + 1 + math.e
    expected = -sum(math.log(positive / (positive + 1)) for positive in sums) / 2
    assert losses.srcl_loss(rows, rows, extras, present, 1).item() == pytest.approx(expected)


def test_srcl_without_extra_positives_is_moco_v3():
    srcl, moco, batch = toy_method("srcl", positives=0), toy_method("moco-v3"), noise_batch("srcl", 0)
    moco.online, moco.target = srcl.online, srcl.target
    assert_same_loss(srcl, srcl(batch, 9), moco(type(batch)(batch.ids, batch.views[:2]), 9) / (4 * 0.2))


@pytest.mark.parametrize("backend", ["faiss", "torch"])
@pytest.mark.parametrize("seed", range(3))
def test_mined_positives_equal_brute_force_and_are_never_the_tile_itself(backend, seed):
    torch.manual_seed(seed)
    tiles, batch, count = 15 + 10 * seed, 8, 2 + 4 * seed
    bank, truth, pushed, step = MemoryBank(65_536, tiles, batch, 16), normalize(torch.randn(tiles, 16)), [], 0
    for _ in range(5):
        for ids in torch.randperm(tiles)[: tiles // batch * batch].view(-1, batch):
            places, present = bank.nearest(truth[ids], ids, count, step, choose_search(backend, CPU))
            for tile, found, kept in zip(ids, places, present, strict=True):
                others = sorted((float(row @ truth[tile]) for own, row in pushed[-tiles:] if own != tile), reverse=True)
                assert (bank.rows[found[kept]] @ truth[tile]).tolist() == pytest.approx(others[:count], abs=1e-6)
            bank.push(keys := normalize(truth[ids] + 0.05 * torch.randn(batch, 16)), ids, step)
            pushed, step = [*pushed, *zip(ids, keys, strict=True)], step + 1


def test_srcl_mines_after_its_warm_up_with_the_unaugmented_view():
    method, found = toy_method("srcl", mining_warm_up=0.5), []
    for step in range(4):
        batch = noise_batch("srcl", step)
        nearest = (method.key(batch.views[2]) @ method.bank.rows[: 8 * step].T).argsort(descending=True)[:, :4]
        assert step == 0 or torch.equal(method.mined(batch, step)[0], method.bank.rows[nearest])
        method(batch, step)
        found.append(method.metrics["positives"].item())
    assert found == [0, 0, 4, 4]


def test_a_queue_fits_the_data_and_never_offers_a_tile_as_its_own_negative():
    method, batch = toy_method("moco-v2", tiles=8), noise_batch("moco-v2", 0, tiles=8)
    method(batch, 0)
    queries, keys = normalize(method.online(batch.views[0])), method.key(batch.views[1])
    assert len(method.queue.rows) == 8
    torch.testing.assert_close(method(batch, 1), losses.batch_info_nce(queries, keys, 0.2))


def test_the_target_follows_by_its_schedule():
    method = toy_method("moco-v3")
    weight, follower = method.online.backbone[0].weight, method.target.backbone[0].weight
    before = follower.clone()
    weight.data += 1
    method.after_update(method.schedule.steps // 2)
    torch.testing.assert_close(follower, before + 0.005)


def test_lars_by_hand():
    weight, bias, idle = (torch.nn.Parameter(torch.tensor(v)) for v in ([[3.0, 4.0]], [1.0], [[0.0, 0.0]]))
    lars = Lars([{"params": [weight, idle], "weight_decay": 0.5}, {"params": [bias], "adapted": False}], lr=2)
    weight.grad, bias.grad, idle.grad = torch.tensor([[-1.5, 8.0]]), torch.tensor([0.25]), torch.ones(1, 2)
    lars.step()  # with its decay the gradient is (0, 10), and the factor 0.001 * 5 / 10
    assert torch.cat([weight[0], bias, idle[0]]).tolist() == pytest.approx([3, 3.99, 0.5, -2, -2])
    weight.grad = idle.grad = None
    lars.step()
    assert bias.item() == pytest.approx(0.5 - 2 * 1.9 * 0.25)


def rates(training, epochs):
    optimiser = make_optimiser(torch.nn.Linear(2, 2), training)
    return [apply_schedule(optimiser, training, round(100 * epoch), 100) for epoch in epochs], optimiser


def test_schedules_scale_to_the_batch_and_shrink_with_the_run():
    assert rates(Training("simclr", epochs=500, batch=64), [4.99, 10, 255, 500])[0] == pytest.approx(
        [0.0375, 0.075, 0.0375, 0]
    )
    assert rates(Training("swav", epochs=50, batch=512), [0.49, 1, 50])[0] == pytest.approx([0.3, 0.6, 0.0006])
    assert rates(Training("moco-v2", epochs=50, batch=32), [0, 11.9, 12, 16])[0] == pytest.approx(
        [0.03, 0.03, 0.003, 0.0003]
    )
    _, optimiser = rates(Training("dino"), [50])
    assert [group["weight_decay"] for group in optimiser.param_groups] == pytest.approx([0.22, 0])


def test_the_quick_layers_compute_the_same():
    plain = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(6, 5), torch.nn.ReLU(inplace=True))
    accelerate(quick := copy.deepcopy(plain))
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for module in (plain, quick):
        module(images).square().sum().backward()
    assert list(plain.state_dict()) == list(quick.state_dict())
    torch.testing.assert_close(*([weight.grad for weight in module.parameters()] for module in (plain, quick)))
