"""Embed the same slides from a disk and from MinIO behind a delay: `python -m benchmarks.buckets SLIDE`.

It needs Linux and `minio`, and runs in a network namespace of its own, which has only loopback.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUPPORT = Path(__file__).resolve().parents[1] / "tests/support"
sys.path.append(str(SUPPORT))

from archives import content  # noqa: E402
from bucket_servers import Relay, bytes_below, isolated_job, minio  # noqa: E402
from ray_cluster import loopback_network  # noqa: E402

SLIDES_IN_SCRATCH = 8.5


def timed_embed(inputs: str, store: Path, encoder: str, *more: str) -> tuple[float, int]:
    """The seconds of the whole command, and the most bytes that its temporary folder was seen to hold."""
    scratch = store.with_name(f"{store.name}-scratch")
    scratch.mkdir()
    slidewise = Path(sys.executable).with_name("slidewise")
    command = [str(slidewise), "embed", inputs, "--out", str(store), "--encoder", encoder, "--device", "cpu", *more]
    peak = 0
    began = time.perf_counter()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while process.poll() is None:
            peak = max(peak, bytes_below(scratch))
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        output = process.communicate()[0].decode()
    if process.returncode:
        sys.exit(output)
    print(*re.findall(r".*(?:tiles/s|Time:).*", output), sep="\n")
    return seconds, peak


def features(store: Path) -> dict:
    return {name: held for name, held in content(store).items() if name.endswith(".h5")}


def measure(options: argparse.Namespace, folder: Path) -> None:
    slides = folder / "slides"
    slides.mkdir()
    original = options.slide.read_bytes()
    for number in range(options.slides):  # a few bytes more make each a slide of its own
        (slides / f"{number:03}{options.slide.suffix}").write_bytes(original + number.to_bytes(4))
    limit = SLIDES_IN_SCRATCH * len(original)

    local_s, _ = timed_embed(str(slides), folder / "local", options.encoder)
    with minio(folder / "minio") as direct, Relay(delay_s=options.delay_ms / 1000) as relay:
        direct.mkdir("lab")
        direct.pipe({f"lab/{path.name}": path.read_bytes() for path in slides.iterdir()})
        bucket_s, peak = timed_embed("s3://lab/", folder / "bucket", options.encoder, "--scratch-gb", str(limit / 1e9))
    print(f"From the disk: {local_s:.1f} s. From the bucket: {bucket_s:.1f} s, in {relay.requests:,} requests.")
    print(f"That is {local_s / bucket_s:.1%} of the local rate, start-up included.")
    print(f"The scratch folder held at most {peak / 1e6:.1f} MB of the {limit / 1e6:.1f} MB allowed.")
    if features(folder / "local") != features(folder / "bucket"):
        sys.exit("The features differ.")
    print("The features are equal.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.buckets", description=__doc__)
    parser.add_argument("slide", type=Path, help="a slide of one file, such as an SVS, of which copies are made")
    parser.add_argument("--slides", type=int, default=50, help="how many copies")
    parser.add_argument("--delay-ms", type=float, default=50, help="added to every request")
    parser.add_argument("--encoder", default="resnet18@random", help="one that needs no download")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        with tempfile.TemporaryDirectory() as folder:
            measure(options, Path(folder))
        return
    command = [sys.executable, "-m", "benchmarks.buckets", "--inside", *sys.argv[1:]]
    with loopback_network() as network, isolated_job(network, command) as job:
        print(*job.communicate(), sep="", end="")
    sys.exit(job.returncode)


if __name__ == "__main__":
    main()
