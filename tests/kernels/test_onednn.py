"""torch's private operators work today, and when they stop working, the public ones take over and it is said."""

import re
from pathlib import Path

import pytest
import torch

from slidewise.engine import SlidewiseError
from slidewise.engine.encoders.cpu.lossy import approximate
from slidewise.engine.encoders.cpu.rewrite import tune_for_cpu
from slidewise.engine.encoders.load import load_encoder
from slidewise.kernels import onednn
from slidewise.kernels.products import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
VIT = "timm:test_vit@random"


@pytest.fixture(autouse=True)
def fresh_trials():
    def forget():
        for trial in (onednn.is_usable, onednn.float_problem, onednn.int8_problem):
            trial.cache_clear()

    forget()
    yield
    forget()


def test_this_torchs_operators_pass_whatever_the_callers_state(recwarn):
    random_state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        assert onednn.is_usable()
        assert onednn.int8_problem() is None
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not recwarn.list


def gone(*arguments):
    return torch.ops.mkldnn._renamed_in_a_later_torch(*arguments)


def with_fewer_arguments(x, weight):
    return x @ weight.T


def without_its_bias(x, weight, bias, *rest):
    return x @ weight.to_dense().T


@pytest.mark.parametrize("operator", [gone, with_fewer_arguments, without_its_bias])
def test_a_changed_operator_gives_way_to_the_public_ones_with_one_warning(operator, monkeypatch, recwarn):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator)
    left, right = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    assert torch.equal(products(left, right), left @ right.T)
    encoder = load_encoder(VIT)
    assert tune_for_cpu(encoder, batch=8) is encoder.module
    [warning] = [str(each.message) for each in recwarn if each.category is RuntimeWarning]
    assert "public operators" in warning
    assert torch.__version__ in warning
    for precision in ("int8", "bfloat16"):
        with pytest.raises(SlidewiseError, match=f"{precision} cannot be used: the private oneDNN operators"):
            approximate(encoder, precision, 8)


def test_a_changed_int8_operator_refuses_int8_and_leaves_float32_fast(monkeypatch):
    monkeypatch.setattr(torch.ops.onednn, "qconv_pointwise", gone)
    assert onednn.is_usable()
    with pytest.raises(SlidewiseError, match="missing or have changed"):
        approximate(load_encoder(VIT), "int8", 8)


def test_no_other_module_calls_a_private_operator():
    root = Path(__file__).parents[2]
    sources = [path for folder in ("kernels", "engine", "probes", "viewer") for path in (root / folder).rglob("*.py")]
    private = re.compile(r"torch\.ops\.(mkldnn|onednn)|torch\.cpu\._")
    assert [path.name for path in sources if private.search(path.read_text())] == ["onednn.py"]
