"""`search`, `view` and `predict` know the same patients as the commands that train."""

import json

import numpy as np
import pytest
from bag_stores import WIDTH, invoke, put_bag
from conftest import needs

from slidewise import viewer
from slidewise.cli.search import search
from slidewise.probes.search import Archive

SLIDES = ["a", "b", "c", "d", "TCGA-A6-2686-01Z-00-DX1.x", "tcga-a6-2686-01z-00-dx2.y"]


@pytest.fixture
def store(tmp_path):
    for number, name in enumerate(SLIDES):
        rows = np.random.default_rng(number).random((4, WIDTH))
        put_bag(tmp_path / "store", name, rows, patient="NA" if name in "cd" else None)
    (tmp_path / "labels.csv").write_text("slide_id,Who,label\na,007,x\nb,7.0,x\nc,8,y")
    return tmp_path / "store"


def test_search_leaves_out_the_patient_of_a_barcode_or_a_table(store):
    hits = Archive(store).similar_slides(SLIDES[-1], exclude="patient")
    assert {hit.slide: hit.patient for hit in hits} == dict.fromkeys("abcd")
    options = ("--labels", store.parent / "labels.csv", "--patient-column", "Who")
    done = invoke(search, store, "--slide", "a", "--exclude", "patient", "--json", *options)
    assert {hit["slide"] for hit in json.loads(done.stdout)} == set(SLIDES[2:])
    assert "patients from 'Who'" in done.stderr and "gives the patient of 1 slide: d" in done.stderr


def test_the_viewer_shows_the_tables_patients_and_leaves_them_out(store):
    httpx = needs("httpx")
    served = viewer.serve(store, labels=store.parent / "labels.csv", patient_column="Who")
    with served as address, httpx.Client(base_url=address, trust_env=False) as client:
        patients = {row[0]: row[3] for row in client.get("api/status").json()}
        version = client.get("api/slide", params={"slide": "a"}).json()["version"]
        query = {"slide": "a", "version": version, "x": 0, "y": 0, "exclude": "patient"}
        found = client.get("api/search", params=query).json()
    assert [patients[name] for name in SLIDES] == ["007", "007", "8", None, "TCGA-A6-2686", "TCGA-A6-2686"]
    assert {hit["slide"] for hit in found["slides"]} == set(SLIDES[2:])
