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
from importlib.metadata import version
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.gpu_case import APERIO, APERIO_JPEG2000, WEIGHTS
from slidewise.engine.encoders.load import load_encoder

PACKAGES = (
    *("imagecodecs", "openslide-bin", "openslide-python", "pydicom", "shapely", "simplejpeg"),
    *("cucim-cu13", "nvidia-nvimgcodec-cu13", "nvidia-nvjpeg==13.0.*", "nvidia-nvjpeg2k-cu13"),
)
PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014", "1")]
CODECS = "shared|shared_cython|imcd|jpeg8|jpeg2k|zlib|deflate"


def needed_files(wheel: Path, python: str) -> dict[str, bytes]:
    """Without tests, other Pythons' modules, codecs that no step uses, and the libraries that only those load."""
    unused = re.compile(
        rf"/tests?/|/test_files/|/include/|libopencv_ext|\.cpython-(?!{python.replace('.', '')}-)"
        rf"|^imagecodecs/_(?!({CODECS})\.).*\.so$"
    )
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name[-1] != "/" and not unused.search(name)}
    spare = {name: files.pop(name) for name in list(files) if name.startswith("imagecodecs.libs/")}
    binaries = [content for name, content in files.items() if name.endswith(".so")]
    for binary in binaries:  # which grows as it goes
        for name in [name for name in spare if Path(name).name.encode() in binary]:
            files[name] = spare.pop(name)
            binaries.append(files[name])
    return files


def pack(out: Path, data: Path, python: str) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(Path(folder, "kit"), "w:xz", preset=3) as kit:

        def add(name: str, content: bytes) -> None:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            kit.addfile(entry, io.BytesIO(content))

        for name in (APERIO, APERIO_JPEG2000):
            add(f"data/slides/{name}", (data / "slides" / name).read_bytes())
        # Rounded to float16 for their size. The GPU and its reference both start from these.
        save_file(load_encoder("resnet18").module.half().state_dict(), weights := Path(folder, WEIGHTS))
        add(f"data/{WEIGHTS}", weights.read_bytes())
        release = version("slidewise")  # the code itself comes from the checkout
        add(f"site/slidewise-{release}.dist-info/METADATA", f"Name: slidewise\nVersion: {release}\n".encode())
        download = [
            "pip",
            "download",
            "-q",
            "--no-deps",
            "--only-binary=:all:",
            "--python-version",
            python,
            "-d",
            folder,
        ]
        subprocess.run(
            [sys.executable, "-m", *download, *(f"--platform={p}" for p in PLATFORMS), *PACKAGES], check=True
        )
        for wheel in sorted(Path(folder).glob("*.whl")):
            for name, content in needed_files(wheel, python).items():
                add(f"site/{name}", content)
        kit.close()
        shutil.move(Path(folder, "kit"), out)
    print(f"{out}: {out.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline_kit", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that SLIDEWISE_TEST_DATA names")
    parser.add_argument("--out", type=Path, default=Path("build/kit.tar.xz"))
    parser.add_argument("--python", default="3.12", help="the other machine's")
    options = parser.parse_args()
    pack(options.out, options.data, options.python)
