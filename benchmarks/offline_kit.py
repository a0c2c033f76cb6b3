"""Pack what `gpu_embedding` and `gpu_training` need on a machine with the usual scientific packages but no network."""

import argparse
import io
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.gpu_case import APERIO, APERIO_JPEG2000, WEIGHTS
from slidewise.engine.encoders.load import load_encoder

# Pinned, because files are picked from these wheels by name. After changing a version, rehearse from the kit again.
PYTHON = "3.12"
PACKAGES = (
    "cucim-cu13==26.10.0",
    "imagecodecs==2027.1.1",
    "nvidia-nvimgcodec-cu13==0.9.0.20",
    "nvidia-nvjpeg==13.0.4.44",  # of CUDA 13.0, like torch 2.11
    "nvidia-nvjpeg2k-cu13==0.11.0.51",
    "openslide-bin==4.0.1.2",
    "openslide-python==1.4.7",
    "pydicom==3.0.2",
    "shapely==2.2.0",
    "simplejpeg==1.9.0",
)
PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014", "1")]
CODECS = ("shared", "shared_cython", "imcd", "jpeg", "jpeg2k", "zlib", "deflate")  # imagecodecs' modules that are kept
UNUSED = re.compile(
    rf"/tests?/|/test_files/|/include/|libopencv_ext|\.cpython-(?!{PYTHON.replace('.', '')}-)"
    rf"|^imagecodecs/_(?!({'|'.join(CODECS)})\.).*\.so$"
)


def needed_files(wheel: Path) -> dict[str, bytes]:
    """Without tests, other Pythons' modules, codecs that no step uses, and the libraries that only those load."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not UNUSED.search(name)]
        files = {name: archive.read(name) for name in names}
    if wheel.name.startswith("imagecodecs"):
        for codec in CODECS:
            if not any(name.startswith(f"imagecodecs/_{codec}.") for name in files):
                raise SystemExit(f"{wheel.name} has no module _{codec}. Bring CODECS up to date.")
    spare = {name: files.pop(name) for name in names if name.startswith("imagecodecs.libs/")}
    binaries = [content for name, content in files.items() if name.endswith(".so")]
    while binaries:
        binary = binaries.pop()
        for name in [name for name in spare if Path(name).name.encode() in binary]:
            files[name] = spare.pop(name)
            binaries.append(files[name])
    return files


def download_wheels(folder: Path) -> list[Path]:
    """Fetch `PACKAGES` as they are built for the other machine."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={PYTHON}", f"--dest={folder}", *(f"--platform={tag}" for tag in PLATFORMS)]
    subprocess.run([*command, *PACKAGES], check=True)
    return sorted(folder.glob("*.whl"))


def contents(data: Path, scratch: Path) -> Iterator[tuple[str, bytes]]:
    """The name and the bytes of each file in the kit."""
    for name in (APERIO, APERIO_JPEG2000):
        yield f"data/slides/{name}", (data / "slides" / name).read_bytes()
    # Rounded to float16 for their size. The GPU and its reference both start from these.
    save_file(load_encoder("resnet18").module.half().state_dict(), scratch / WEIGHTS)
    yield f"data/{WEIGHTS}", (scratch / WEIGHTS).read_bytes()
    release = version("slidewise")  # the code itself comes from the checkout
    yield f"site/slidewise-{release}.dist-info/METADATA", f"Name: slidewise\nVersion: {release}\n".encode()
    for wheel in download_wheels(scratch):
        for name, content in needed_files(wheel).items():
            yield f"site/{name}", content


def pack(out: Path, data: Path) -> None:
    """Write the kit to `out`, with the real slides from the folder `data`."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        packed = Path(folder, "kit")
        with tarfile.open(packed, "w:xz", preset=3) as kit:
            for name, content in contents(data, Path(folder)):
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                entry.mode = 0o755
                kit.addfile(entry, io.BytesIO(content))
        shutil.move(packed, out)
    print(f"{out}: {out.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline_kit", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that SLIDEWISE_TEST_DATA names")
    parser.add_argument("--out", type=Path, default=Path("build/kit.tar.xz"), help="the file to write")
    options = parser.parse_args()
    pack(options.out, options.data)
