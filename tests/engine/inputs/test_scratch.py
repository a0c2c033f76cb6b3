"""Slides on a slow disk are copied ahead. bucket_cases.py has the slides at URLs."""

from archives import differences, write_archive
from bucket_servers import bytes_below
from slide_files import write_dicom, write_mrxs
from stores import put

from slidewise.engine import Runtime
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.copies import full_digest
from slidewise.engine.inputs.scratch import SLIDES_AHEAD, Scratch


def test_copies_are_whole_and_a_slide_that_does_not_fit_is_read_where_it_is(tmp_path, kidney):
    slides = tmp_path / "slides"
    put(slides / "z.zarr/0/c/0", "a chunk")
    put(slides / "large.svs", "x" * 1_000_001)
    put(slides / "gone.svs", "x")
    write_mrxs(slides / "m.mrxs", kidney[:256, :256])
    write_dicom(slides / "series", kidney[:512, :512])
    sources = {source.id: source for source in collect(slides).sources}
    (slides / "gone.svs").unlink()
    with Scratch(list(sources.values()), Runtime(scratch=tmp_path / "fast", scratch_gb=0.001), 1) as scratch:
        arrived = {source.id: source for source in scratch}
        assert "cannot be read" in arrived.pop("gone").problem
        assert arrived.pop("large") == sources["large"]
        scratch.release(sources["large"])
        for name, copy in arrived.items():
            assert all(file.is_relative_to(tmp_path / "fast") for file in copy.files)
            assert full_digest(copy) == full_digest(sources[name])
    assert set(arrived) == {"m", "series", "z"} and (slides / "large.svs").exists()
    assert not any((tmp_path / "fast").iterdir())


def test_only_a_few_slides_are_fetched_ahead(tmp_path):
    sources = collect([put(tmp_path / f"{number}.svs", "x") for number in range(40)]).sources
    with Scratch(sources, Runtime(scratch=tmp_path / "fast"), 2) as scratch:
        for source in scratch:
            assert 1 <= bytes_below(tmp_path / "fast") <= 2 + SLIDES_AHEAD
            scratch.release(source)


def test_the_store_is_the_same_with_room_for_one_slide_at_a_time(embedder, tmp_path, monkeypatch):
    archive = write_archive(tmp_path / "slides", 3)
    embedder.embed(archive, tmp_path / "plain")
    room = 1.5 * (archive / "0000.svs").stat().st_size / 1e9
    runtime = Runtime(device="cpu", scratch=tmp_path / "fast", scratch_gb=room)
    for holder in (embedder, embedder._pool):  # which keeps the warm worker
        monkeypatch.setattr(holder, "runtime", runtime)
    embedder.embed(archive, tmp_path / "store")
    assert differences(tmp_path / "store", tmp_path / "plain") == []
    assert not any((tmp_path / "fast").iterdir())
