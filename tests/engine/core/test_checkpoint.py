import signal

import pytest
import torch

from slidewise.engine.core.checkpoint import Checkpoint, deferred_signals
from slidewise.engine.core.errors import SlidewiseError


def test_a_state_comes_back_as_it_was_saved(tmp_path):
    checkpoint = Checkpoint(tmp_path / "run/checkpoint.pt")
    assert checkpoint.load() is None
    weight = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    checkpoint.save({"step": 3, "optimiser": {0: {"exp_avg": weight}}, "history": [(0.5, 2**100)]})
    state = checkpoint.load()
    moment = state.pop("optimiser")[0]["exp_avg"]
    assert state == {"step": 3, "history": [(0.5, 2**100)]}
    assert moment.equal(weight)
    assert moment.stride() == weight.stride()  # a fused optimiser needs its moments laid out as their weights are
    checkpoint.remove()
    assert list(checkpoint.path.parent.iterdir()) == []


@pytest.mark.parametrize("damage", ["cut", "one byte", "empty"])
def test_a_damaged_file_is_refused(tmp_path, damage):
    checkpoint = Checkpoint(tmp_path / "checkpoint.pt", advice="Start again.")
    checkpoint.save({"weights": torch.zeros(10_000)})
    content = bytearray(checkpoint.path.read_bytes())
    content[len(content) // 2] ^= 1
    checkpoint.path.write_bytes({"cut": content[:1000], "one byte": content, "empty": b""}[damage])
    with pytest.raises(SlidewiseError, match=r"is damaged or cannot be read\. Start again\."):
        checkpoint.load()


def test_a_file_without_a_version_is_the_first_format_and_a_newer_one_is_refused(tmp_path):
    checkpoint = Checkpoint(tmp_path / "checkpoint.pt")
    torch.save({"done": 2}, checkpoint.path)
    assert checkpoint.load() == {"done": 2}
    torch.save({"format_version": 2}, checkpoint.path)
    with pytest.raises(SlidewiseError, match="newer Slidewise"):
        checkpoint.load()


def test_ctrl_c_waits_for_the_end_of_the_block():
    before = signal.getsignal(signal.SIGINT)
    seen = []

    def loop():
        with deferred_signals() as signals:
            signal.raise_signal(signal.SIGINT)
            seen.extend(signals)

    with pytest.raises(KeyboardInterrupt):
        loop()
    assert seen == [signal.SIGINT]
    assert signal.getsignal(signal.SIGINT) is before
