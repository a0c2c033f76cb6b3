"""Jobs that split the inputs between them, and never talk to each other."""

import numpy as np
import pytest
from stores import put, read, reasons, served, slide, snapshot, states

from slidewise.engine import Settings, SlidewiseError, Store
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.shards import parse_shard, size_of, take_shard
from slidewise.engine.pipeline.plan import Plan
from slidewise.engine.pipeline.task import Request


@pytest.fixture
def folder(tmp_path):
    for name, variant in [("a", 0), ("b", 1), ("c", 2), ("d", 3), ("glass", "glass"), ("x/a", 0), ("y/a", 0)]:
        slide(tmp_path / f"in/{name}.svs", variant)
    put(tmp_path / "in/zero.svs", b"")
    return tmp_path / "in"


@pytest.mark.parametrize("numbers", [(0, 1, 2), (3, 2, 1)])
def test_the_shards_together_equal_a_single_run(folder, tmp_path, embedder, numbers):
    embedder.embed(folder, whole := tmp_path / "whole")
    shares = []
    for number in numbers:
        shares += [record.id for record in embedder.embed(folder, tmp_path / "store", shard=f"{number}/3").records]
        assert {name for name, state in states(tmp_path / "store").items() if state == "pending"} == (
            set(states(whole)).difference(shares)
        )
    assert sorted(shares) == list(states(whole))
    assert Store(tmp_path / "store").status() == Store(whole).status()
    assert served(tmp_path / "store") == ["a", "b", "c", "d"]
    assert all(np.array_equal(read(tmp_path / "store", name), read(whole, name)) for name in "abcd")


def test_copies_go_to_one_shard_and_sizes_are_balanced(tmp_path):
    for number in range(40):
        put(tmp_path / f"{number}.svs", bytes([number]) * (1000 + 100 * (number // 2)))
    copies = {put(tmp_path / f"copy{number}.svs", "same").stem for number in range(4)}
    shards = [take_shard(collect(tmp_path).sources, index, 4) for index in range(4)]
    assert sorted(len(copies & {source.id for source in shard}) for shard in shards) == [0, 0, 0, 4]
    sizes = [sum(map(size_of, shard)) for shard in shards]
    assert max(sizes) < 1.1 * min(sizes)


def test_a_shard_that_started_early_leaves_the_others_records_alone(folder, tmp_path, embedder):
    store = embedder.embed(slide(tmp_path / "elsewhere/b.svs", 4), tmp_path / "store").store
    slow = Plan(store, Request(Settings()), {"other": {}})
    embedder.embed(folder, store.root)
    before, told = snapshot(store.root, "*"), reasons(store.root)
    assert any("belongs to another slide" in (why or "") for why in told.values())
    for plan in (slow, Plan(store, Request(Settings()), {"other": {}})):
        plan.register(collect(folder).sources)
        assert (snapshot(store.root, "*"), reasons(store.root)) == (before, told)


def test_more_shards_than_slides_is_no_error(tmp_path, embedder):
    report = embedder.embed(slide(tmp_path / "a.svs"), tmp_path / "store", shard="3/8")
    assert (report.records, states(tmp_path / "store")) == ([], {"a": "pending"})


@pytest.mark.parametrize("text", ["4/3", "0/0", "-1/3", "1", "a/b", "/4"])
def test_a_shard_that_does_not_exist_is_refused(text):
    with pytest.raises(SlidewiseError, match="A shard is I/N"):
        parse_shard(text)
