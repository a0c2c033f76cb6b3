"""`--ray`, on a real cluster of two nodes."""

import json
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import timm
from archives import PATIENCE_S, Faults, differences, finished, write_archive
from conftest import QUICK_ENCODER, command, needs
from ray_cluster import ADDRESS, OWN_PROCESSES
from safetensors.torch import save_file

from slidewise.engine import Runtime, SlidewiseError, Store, embed
from slidewise.engine.pipeline.workers import share_nodes
from slidewise.engine.workers.cluster import Node

pytestmark = pytest.mark.slow

SLIDES = 12


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("archive"), SLIDES)


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory):
    needs("ray")
    faults, private = Faults(tmp_path_factory.mktemp("cluster") / "faults"), tmp_path_factory.mktemp("private")
    network.start_node("head", private, faults.variables, head=True)
    return SimpleNamespace(faults=faults, private=private)


def run_script(network, script, *arguments, before=(), **options):
    """Returns what it printed, as JSON."""
    with network.job([*before, sys.executable, "-c", script, *map(str, arguments)], **options) as process:
        output, errors = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 0, errors
    return json.loads(output)


def embed_command(archive, store):
    return command("embed", archive, "--out", store, "--encoder", QUICK_ENCODER, "--ray", ADDRESS)


def test_a_killed_node_loses_nothing(network, cluster, archive, embedder, tmp_path):
    second = network.start_node("second", cluster.private, cluster.faults.variables)
    cluster.faults.order("all.block")
    with network.job(embed_command(archive, tmp_path / "store")) as driver:
        cluster.faults.wait(processes=2)  # both nodes are inside a slide
        second.kill()
        second.wait()
        cluster.faults.order()
        errors = driver.communicate(timeout=PATIENCE_S)[1]
    assert driver.returncode == 0, errors
    assert errors.count("The other workers take over its slides.") == 1 and "Traceback" not in errors
    embedder.embed(archive, tmp_path / "clean")
    assert finished(tmp_path / "store") == SLIDES
    assert differences(tmp_path / "store", tmp_path / "clean") == []


def test_sigterm_stops_a_driver_cleanly(network, cluster, archive, tmp_path):
    cluster.faults.order("all.block")
    with network.job(embed_command(archive, tmp_path)) as driver:
        cluster.faults.wait()
        driver.terminate()
        errors = driver.communicate(timeout=PATIENCE_S)[1]
    cluster.faults.order()
    assert driver.returncode == 128 + signal.SIGTERM
    ours = [line for line in errors.splitlines() if "(raylet)" not in line]  # Ray tells every driver of a lost node
    assert [line.split()[0] for line in ours] == ["Found", "Tiles", "Stopped."]
    assert list(tmp_path.rglob("*.tmp")) == []


def test_a_slide_that_gets_its_actor_killed_fails_alone(network, cluster, archive, tmp_path):
    cluster.faults.order("0001.killparent")
    slides = [archive / "0000.svs", archive / "0001.svs"]
    with network.job([*embed_command(slides[0], tmp_path), slides[1]]) as driver:
        errors = driver.communicate(timeout=PATIENCE_S)[1]
    cluster.faults.order()
    assert driver.returncode == 1, errors
    sound, killer = Store(tmp_path).status()
    assert (sound.status, killer.status) == ("done", "failed")
    assert killer.reason.startswith("the process that read it was lost on Ray node")


OWN_CONNECTION = """
import json, sys, ray
from slidewise.engine import Embedder, SlidewiseError

address, *paths = sys.argv[1:]
ray.init(address, log_to_driver=False)
job, said = ray.get_runtime_context().get_job_id(), []
embedder = Embedder("timm:test_resnet@weights.safetensors", ray=address)
for slides, store in zip(paths[::2], paths[1::2]):
    try:
        said.append(embedder.embed(slides, store).records[0].status)
    except SlidewiseError as error:
        said.append(str(error))
embedder.close()
print(json.dumps([*said, ray.is_initialized() and ray.get_runtime_context().get_job_id() == job]))
"""


def test_unshared_paths_relative_weights_and_the_callers_own_connection(network, cluster, archive, tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.safetensors")
    slide, hidden = archive / "0000.svs", shutil.copy(archive / "0001.svs", cluster.private)
    paths = (slide, "store", slide, cluster.private / "store", hidden, "store")
    shared, store, slides, connected = run_script(network, OWN_CONNECTION, ADDRESS, *paths, cwd=tmp_path)
    assert shared == "done"
    assert f"does not see the store {cluster.private / 'store'}." in store
    assert f"does not see the same {hidden}." in slides
    assert connected is True
    assert list(cluster.private.rglob("*.tmp")) == []


AUTOSCALING = """
import json, sys, threading, time, ray
from ray._private.state import actors
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_put
from slidewise.engine import embed

address, slide, store, encoder = sys.argv[1:]
ray.init(address, log_to_driver=False)
groups = [NodeGroupConfig(name=name, resources={"CPU": 1}, max_count=most) for name, most in (("head", 1), ("cpu", 9))]
key = {"key": ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, "namespace": ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE}
_internal_kv_put(value=ClusterConfig(node_group_configs=groups).SerializeToString(), **key)  # as an autoscaler does

def ours():
    return list(actors(job_id=ray.get_runtime_context().job_id).values())

def announce():
    while not ours():
        time.sleep(0.05)
    print("asked", flush=True)

threading.Thread(target=announce, daemon=True).start()
status = embed(slide, store, encoder, ray=address).records[0].status
_internal_kv_del(**key)
heads = {node["NodeID"] for node in ray.nodes() if "node:__internal_head__" in node["Resources"]}
print(json.dumps([status, [actor["Address"]["NodeID"] in heads for actor in ours()]]))
"""


def test_an_autoscaling_cluster_is_asked_for_a_node_and_its_head_is_spared(network, cluster, archive, tmp_path):
    arguments = [ADDRESS, archive / "0000.svs", tmp_path, QUICK_ENCODER]
    with network.job([sys.executable, "-c", AUTOSCALING, *arguments]) as driver:
        assert driver.stdout.readline() == "asked\n", driver.stderr.read()
        added = network.start_node("added", cluster.private, cluster.faults.variables)
        output, errors = driver.communicate(timeout=PATIENCE_S)
    added.kill()
    assert driver.returncode == 0, errors
    assert json.loads(output.splitlines()[-1]) == ["done", [False]]  # one slide asks for one worker, not for nine


NO_CLUSTER = """
import json, os, sys
from slidewise.engine import SlidewiseError, embed

said = []
for address in sys.argv[1:]:
    try:
        embed("slides", "store", ray=address)
    except SlidewiseError as error:
        said.append(str(error))
print(json.dumps([said, [name for name in os.listdir("/proc") if name.isdigit()]]))
"""


def test_no_address_starts_a_cluster(empty_network, tmp_path):
    needs("ray")
    malformed = ["local", "", "head", "ray://127.0.0.1:10001"]
    addresses = [*malformed, "auto", ADDRESS]
    said, processes = run_script(empty_network, NO_CLUSTER, *addresses, before=OWN_PROCESSES, cwd=tmp_path)
    assert [message.rpartition(", not ")[2] for message in said[:-2]] == [f"{address!r}." for address in malformed]
    assert said[-2].startswith("No Ray cluster is running on this machine")
    assert said[-1] == f"No Ray cluster answers at {ADDRESS}: Connection refused."
    assert processes == ["1"]


def test_a_missing_ray_names_the_extra(archive, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SlidewiseError, match="`ray` extra"):
        embed(archive, tmp_path, QUICK_ENCODER, ray=ADDRESS)


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        (Runtime(), [("two GPUs", 8, 1), ("two GPUs", 8, 1), ("one GPU", 4, 1)]),
        (Runtime(threads=6), [("two GPUs", 3, 1), ("two GPUs", 3, 1), ("one GPU", 4, 1)]),
        (Runtime(device="cpu"), [("plain", 32, 0), ("two GPUs", 17, 0), ("one GPU", 4, 0)]),
    ],
)
def test_one_worker_for_each_gpu_or_else_each_node(runtime, expected):
    nodes = [Node("head", 0, 0), Node("plain", 32, 0), Node("two GPUs", 17, 2), Node("one GPU", 4, 1)]
    assert [(node.name, cpus, gpus) for node, cpus, gpus in share_nodes(nodes, runtime)] == expected
    with pytest.raises(SlidewiseError, match="offers a GPU"):
        share_nodes(nodes[:2], Runtime(device="cuda"))
