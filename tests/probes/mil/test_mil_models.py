"""Each MIL model against its formula, written out with plain operations."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from slidewise.kernels.products import Dense
from slidewise.probes.mil import Mil, network
from slidewise.probes.mil.c2c import C2c, kmeans
from slidewise.probes.mil.layers import dropout, matmul, tanh
from slidewise.probes.mil.models import MODELS, build
from slidewise.probes.mil.optimisers import LookaheadRAdam
from slidewise.probes.mil.transmil import nystrom, pseudo_inverse

WIDTH = 12


def made(model, tiles, classes=3, **settings):
    """A network without dropout and with a scaling of its own, a bag, and that bag standardised."""
    torch.manual_seed(tiles)
    net = build(WIDTH, classes, Mil(model=model, **settings)).eval()
    net.centre.normal_()
    net.scale.uniform_(0.5, 2)
    bag = 3 * torch.randn(tiles, WIDTH)
    return net, bag, (bag - net.centre) * net.scale


def linear(layer, rows):
    return F.linear(rows, layer.weight, layer.bias)


def gradients(net, loss):
    found = torch.autograd.grad(loss, list(net.parameters()), allow_unused=True, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def assert_same(net, output, logits, attention, loss):
    torch.testing.assert_close(output.logits.softmax(0), logits.softmax(0))
    torch.testing.assert_close(output.attention, attention)
    torch.testing.assert_close(output.loss, loss)
    torch.testing.assert_close(gradients(net, output.loss), gradients(net, loss), atol=2e-5, rtol=1e-3)


def hinge(scores, truth):
    return (scores - scores[:, [truth]] + (torch.arange(2) != truth)).logsumexp(1)


@pytest.mark.parametrize("tiles", [1, 5, 40, 1100])
@pytest.mark.parametrize(
    ("model", "subtyping"),
    [("abmil", None), ("clam-sb", False), ("clam-sb", None), ("clam-mb", False), ("clam-mb", True)],
)
def test_abmil_and_clam(model, subtyping, tiles):
    net, bag, rows = made(model, tiles, subtyping=subtyping)
    label, count = 1, min(8, tiles // 2)
    hidden = linear(net.embed, rows).relu()
    gates = linear(net.gates, hidden)
    attention = linear(net.attend, gates[:, :256].tanh() * gates[:, 256:].sigmoid()).softmax(0)
    columns = [attention[:, c if model == "clam-mb" else 0] for c in range(3)]
    logits = torch.stack([linear(net.classify, column @ hidden)[c] for c, column in enumerate(columns)])
    loss = F.cross_entropy(logits, torch.tensor(label))
    if model != "abmil":
        terms = []
        for c, head in enumerate(net.instance_heads if count else ()):
            ranked = hidden[columns[c].argsort(descending=True)]
            if c == label:
                terms.append(torch.cat([hinge(head(ranked[:count]), 1), hinge(head(ranked[-count:]), 0)]).mean())
            elif subtyping is not False:
                terms.append(hinge(head(ranked[:count]), 0).mean())
        loss = 0.7 * loss + 0.3 * sum(terms) / max(1, len(terms))
    assert_same(net, net(bag, label), logits, attention, loss)


def test_mean_pooling():
    net, bag, rows = made("mean", 21)
    logits = net.classify(linear(net.embed, rows).relu().mean(0))
    assert_same(net, net(bag, 2), logits, torch.full((21, 1), 1 / 21), F.cross_entropy(logits, torch.tensor(2)))


@pytest.mark.parametrize("tiles", [1, 37])
def test_dsmil(tiles):
    net, bag, rows = made("dsmil", tiles)
    scores = net.classify_tile(rows)
    queries = linear(net.query[2], linear(net.query[0], rows).relu()).tanh()
    attention = torch.stack([(queries @ queries[top] / math.sqrt(128)).softmax(0) for top in scores.argmax(0)], 1)
    of_bag, truth = net.classify((attention.T @ rows).flatten()), torch.tensor([0.0, 0, 1])
    loss = sum(F.binary_cross_entropy(each.sigmoid(), truth) / 2 for each in (of_bag, scores.amax(0)))
    assert_same(net, net(bag, 2), of_bag.sigmoid().log(), attention, loss)


def plain_layer(layer, tokens):
    spare = -len(tokens) % 256 if len(tokens) > 256 else 0
    padded = torch.cat([torch.zeros(spare, 512), layer.norm(tokens)])
    q, k, v = (each.view(-1, 8, 64).transpose(0, 1) for each in linear(layer.project, padded).chunk(3, 1))
    weights = (q @ k.mT / 8).softmax(2)
    if len(tokens) > 256:
        few_q, few_k = (each.reshape(8, 256, -1, 64).mean(2) for each in (q, k))
        first, middle, last = ((a @ b.mT / 8).softmax(2) for a, b in ((q, few_k), (few_q, few_k), (few_q, k)))
        inverse, eye = middle.mT / (middle.abs().sum(1).max() * middle.abs().sum(2).max()), torch.eye(256)
        for _ in range(6):
            near = middle @ inverse
            inverse = inverse @ (13 * eye - near @ (15 * eye - near @ (7 * eye - near))) / 4
        weights = first @ inverse @ last
    mixed = (weights @ v + layer.local(v[None])[0]).transpose(0, 1).reshape(-1, 512)
    looks = (q[:, spare, None] @ k[:, spare + 1 :].mT / 8).softmax(2).mean((0, 1))
    return tokens + linear(layer.merge, mixed)[spare:], looks


@pytest.mark.parametrize("tiles", [1, 2, 23, 260])
def test_transmil(tiles):
    net, bag, rows = made("transmil", tiles)
    side = math.ceil(math.sqrt(tiles))
    places = torch.arange(side * side) % tiles
    with torch.set_grad_enabled(small := tiles < 256):
        tokens, _ = plain_layer(net.first, torch.cat([net.class_token, linear(net.embed, rows).relu()[places]]))
        grid = tokens[1:].T.reshape(1, 512, side, side)
        grid = grid + net.places[0](grid) + net.places[1](grid) + net.places[2](grid)
        tokens, looks = plain_layer(net.second, torch.cat([tokens[:1], grid.reshape(512, -1).T]))
        logits, output = net.classify(net.norm(tokens[0])), net(bag, 0)
    attention = torch.zeros(tiles).index_add(0, places, looks.detach())[:, None]
    if small:
        assert_same(net, output, logits, attention, F.cross_entropy(logits, torch.tensor(0)))
    torch.testing.assert_close((output.logits, output.attention), (logits, attention))


def test_nystrom_attention_is_near_the_exact_one_where_the_landmarks_stand_for_the_tokens():
    torch.manual_seed(0)
    queries, values = 1.5 * torch.randn(1, 1, 256, 64).repeat_interleave(2, 2), torch.randn(1, 1, 512, 64)
    exact = F.scaled_dot_product_attention(queries, queries, values)
    torch.testing.assert_close(nystrom(queries, queries, values), exact, atol=1e-3, rtol=0)
    matrices = (torch.randn(2, 9, 9) + 5 * torch.eye(9)).softmax(2)
    torch.testing.assert_close(pseudo_inverse(matrices), torch.linalg.pinv(matrices))


def test_the_fast_layers_have_the_values_and_gradients_of_torchs():
    torch.manual_seed(0)
    layer, rows, stack = Dense(9, 5), torch.randn(7, 9, requires_grad=True), torch.randn(2, 5, 4, requires_grad=True)
    ours = matmul(tanh(4 * layer(rows)).expand(2, -1, -1), stack)
    plain = (4 * linear(layer, rows)).tanh() @ stack
    inputs, weights = [rows, stack, layer.weight, layer.bias], torch.randn(2, 7, 4)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(plain, inputs, weights))


def test_dropout_drops_a_quarter_of_every_column_independently():
    dropped = dropout(torch.ones(20_000, 16), torch.Generator().manual_seed(0))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert ((dropped == 0).float().mean(0) - 0.25).abs().max() < 0.012
    assert (dropped.T.corrcoef() - torch.eye(16)).abs().max() < 0.03


@pytest.mark.parametrize("model", ["clam-mb", "dsmil", "mean", "kernel-att"])
def test_a_bag_too_large_to_keep_its_activations_has_the_same_gradients_with_dropout(model, monkeypatch):
    monkeypatch.setitem(network.BLOCK_ROWS, "cpu", 32)
    found = []
    for kept in (1000, 50):
        monkeypatch.setitem(network.KEPT_ROWS, "cpu", kept)
        net, bag, _ = made(model, 100)
        found.append(gradients(net, net.train()(bag, 0).loss))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("model", [name for name in MODELS if name != "transmil"])
def test_the_order_of_the_tiles_does_not_matter(model):
    net, bag, _ = made(model, 50)
    order = torch.randperm(50)
    one, other = net(bag), net(bag[order])
    torch.testing.assert_close((one.logits, one.attention[order]), (other.logits, other.attention))


def test_lookahead_radam_follows_torchs_radam():
    torch.manual_seed(0)
    ours = torch.randn(30, requires_grad=True)
    theirs, slow = ours.detach().clone().requires_grad_(), ours.detach().clone()
    optimisers = LookaheadRAdam([ours], 0.05, 0.1), torch.optim.RAdam([theirs], 0.05, weight_decay=0.1)
    for step in range(1, 21):
        ours.grad = torch.randn(30)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
        if step % 6 == 0:
            theirs.data.copy_(slow := (slow + theirs.detach()) / 2)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
def test_a_gpu_scores_as_the_cpu_does_and_trains_in_the_same_direction(model, monkeypatch):
    for module in ("abmil", "mean"):  # the devices' random numbers differ
        monkeypatch.setattr(f"slidewise.probes.mil.{module}.dropout", lambda values, _: values)
    first_tiles = torch.arange(64).view(8, 8)
    monkeypatch.setattr(C2c, "sample", lambda _, hidden: ((rows := first_tiles.to(hidden.device)), rows >= 0))
    net, bag, _ = made(model, 700)
    on_cpu = net(bag, 1)
    expected = gradients(net, on_cpu.loss)
    on_gpu = net.cuda()(bag.cuda(), 1)
    np.testing.assert_allclose(on_gpu.logits.detach().cpu(), on_cpu.logits.detach(), atol=5e-3)
    np.testing.assert_allclose(on_gpu.attention.detach().cpu(), on_cpu.attention.detach(), rtol=2e-2)
    mixed = gradients(net, net.train()(bag.cuda(), 1).loss)
    assert F.cosine_similarity(mixed.cpu(), expected, 0) > 0.95


@pytest.mark.parametrize("tiles", [1, 37])
def test_mil_rnn(tiles):
    net, bag, rows = made("mil-rnn", tiles)
    net.classify_tile.weight.data.normal_(std=0.1)
    scores, rnn, logits = net.classify_tile(rows), net.rnn, []
    for c in range(3):
        state = torch.zeros(128)
        for row in rows[scores[:, c].argsort()[-10:]]:
            state = (rnn.weight_ih_l0 @ row + rnn.bias_ih_l0 + rnn.weight_hh_l0 @ state + rnn.bias_hh_l0).relu()
        logits.append(net.classify(state)[c])
    logits = torch.stack(logits)
    of_top_tiles = F.binary_cross_entropy(scores.amax(0).sigmoid(), torch.tensor([0.0, 0, 1]))
    assert_same(net, net(bag, 2), logits, scores.softmax(0), F.cross_entropy(logits, torch.tensor(2)) + of_top_tiles)


@pytest.mark.parametrize("tiles", [1, 30, 200])
def test_c2c(tiles):
    net, bag, rows = made("c2c", tiles)
    hidden = linear(net.embed[2], linear(net.embed[0], rows).relu()).relu()
    scores = net.attend(net.gate(hidden).tanh())[:, 0]
    torch.testing.assert_close(net(bag).logits, net.classify(scores.softmax(0) @ hidden))
    net.seeds.seed(1)
    clusters = [own[kept] for own, kept in zip(*net.sample(hidden.detach()), strict=True)]
    chosen = torch.cat(clusters)
    assert len(chosen) == len(chosen.unique()) >= min(tiles, 20) and max(map(len, clusters)) <= 8
    logits, truth = net.classify(scores[chosen].softmax(0) @ hidden[chosen]), torch.tensor(1)
    uneven = [
        F.kl_div(scores[own].log_softmax(0), torch.ones(len(own)) / len(own), reduction="sum")
        for own in clusters
        if len(own) > 4
    ]
    of_tiles = F.cross_entropy(net.classify_tile(hidden[chosen]), truth.expand(len(chosen)))
    net.seeds.seed(1)
    loss = F.cross_entropy(logits, truth) + 0.01 * of_tiles + 0.01 * sum(uneven)
    assert_same(net, net(bag, 1), logits, scores.softmax(0)[:, None], loss)


def test_c2cs_clusters_are_a_fixed_point_of_k_means():
    torch.manual_seed(0)
    rows = torch.randn(60, 5) / 10 + torch.eye(5).repeat(12, 1)
    members = kmeans(rows, 3, torch.Generator().manual_seed(0))
    centres = torch.stack([rows[own].mean(0) for own in members])
    assert (members.sum(0) == 1).all() and torch.equal(torch.cdist(rows, centres).argmin(1), members.int().argmax(0))


@pytest.mark.parametrize("tiles", [1, 37, 80])
def test_kernel_att(tiles, monkeypatch):
    monkeypatch.setattr("slidewise.probes.mil.kernel_att.MAX_KEYS", 40)
    net, bag, rows = made("kernel-att", tiles)
    net.attend.weight.data.normal_(std=0.1)
    net.mix.data.fill_(0.7)
    net.sharpness.data.fill_(0.02)
    hidden = linear(net.embed, rows).relu()
    attended = hidden[::2] if tiles == 80 else hidden
    distances = (linear(net.query, hidden)[:, None] - linear(net.key, attended)).square().sum(2)
    hidden = hidden + net.mix * (-net.sharpness * distances).exp().softmax(1) @ linear(net.value, attended)
    attention = net.attend(linear(net.gate, hidden).tanh()).softmax(0)
    logits = net.classify(attention[:, 0] @ hidden)
    assert_same(net, net(bag, 0), logits, attention, F.cross_entropy(logits, torch.tensor(0)))
