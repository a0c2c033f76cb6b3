"""Find the slides that URLs name. A prefix in a bucket gives the same slides and ids as a folder of the same files."""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.settings import InputKind
from slidewise.engine.core.threads import in_parallel
from slidewise.engine.core.urls import public_url
from slidewise.engine.inputs.clients import Client, Clients, RemoteFile, UnreachableError, WebClient, checked_url
from slidewise.engine.inputs.folders import STORE_FOLDERS
from slidewise.engine.inputs.remote import RemoteSlide, parts_of
from slidewise.engine.inputs.source import SLIDE_SUFFIXES, Source, without_suffix
from slidewise.engine.slides.libraries import quiet_parsers
from slidewise.engine.slides.zarr_files import GROUP_FILES, is_zarr_content

LOOKUPS_AT_ONCE = 32
MAX_UNREACHABLE = 3  # slides in a row, after which their host is not asked for the others
REMEMBERED_FOLDERS = 256
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")  # beside slides, these are thumbnails and labels
DICOM_SUFFIXES = (".dcm", ".dicom")
DICOM_HEADER_BYTES = (16 << 10, 4 << 20)  # the first nearly always holds the series' id
SERIES_TAG = 0x0020000E
NEEDS_FILES = (
    "slides are needed as files here. Copy them to a disk, or mount the bucket. Only `embed`, `inspect`, and "
    "`predict` with a probe or a MIL model, take URLs."
)

Listing = dict[str, RemoteFile]  # by path below a folder


class BucketFinder:
    """Lists and looks up URLs.

    Args:
        kind: Plain pictures below a prefix are taken only if this is `slides`.
        ignored: Counts the files that are no images, by suffix.
        allowed: Whether the command can work with URLs at all.
    """

    def __init__(self, kind: InputKind, ignored: Counter[str], allowed: bool) -> None:
        self.allowed = allowed
        self.kind = kind
        self.ignored = ignored
        self.clients = Clients()
        self.pictures: list[str] = []  # passed over, since they may be patches
        self._unreachable: dict[str, list[str]] = defaultdict(list)  # by host, the latest failures
        self._series = Cache[dict[str, Source]](REMEMBERED_FOLDERS)

    def checked(self, url: str) -> str:
        """The URL in the form that the other methods take, if it can be used."""
        url = checked_url(url)
        if not self.allowed:
            raise SlidewiseError(f"{public_url(url)} is a URL, and {NEEDS_FILES}")
        return url

    def content(self, url: str, most_bytes: int) -> bytes:
        """All of one small file, such as a manifest."""
        client = self.clients.of(url)
        try:
            file = client.look_up(url)
            if file is None or file.size > most_bytes:
                raise SlideError(f"it is a folder, or larger than {most_bytes / 1e6:g} MB")
            return b"".join(RemoteSlide(url, client=client).read(parts_of(file)))
        except SlideError as error:
            raise SlidewiseError(f"{public_url(url)} cannot be read: {error}.") from error

    def named(self, url: str) -> list[Source]:
        """The slides that a URL on the command line stands for: one, or all below a prefix."""
        url = self.checked(url)
        if self.kind == "patches":
            raise SlidewiseError("Patches cannot be read from URLs. Copy them to a folder first.")
        client = self.clients.of(url)
        is_web = isinstance(client, WebClient)
        if not url.endswith("/") and (is_web or _suffix(url) in SLIDE_SUFFIXES):
            return [self.slide(url)]
        try:
            found = self._below(client, url.rstrip("/"))
            if not found and not url.endswith("/") and client.look_up(url):
                return [self.slide(url)]
        except SlideError as error:
            raise SlidewiseError(f"{public_url(url)} cannot be listed: {error}.") from error
        if not found:
            pictures = " Its PNG and JPEG files count as slides only with --as slides." if self.pictures else ""
            raise SlidewiseError(f"{url} holds no slides.{pictures}")
        return found

    def slides(self, urls: Sequence[str]) -> list[Source]:
        """The `slide` of each URL."""
        return in_parallel(self.slide, urls, LOOKUPS_AT_ONCE)

    def slide(self, url: str) -> Source:
        """The one slide that a checked URL is, or is a part of. One that cannot be reached has a `problem`."""
        url = url if "?" in url else url.rstrip("/")
        client = self.clients.of(url)
        shown = public_url(url)
        name = (unquote(shown) if isinstance(client, WebClient) else shown).rstrip("/").rpartition("/")[2]
        failures = self._unreachable[shown.split("/")[2]]
        if len(failures) >= MAX_UNREACHABLE:
            return _refused(name, shown, failures[0])
        try:
            source = self._slide(client, url, name)
        except SlideError as error:
            if isinstance(error, UnreachableError):
                failures.append(str(error))
            return _refused(name, shown, str(error))
        failures.clear()
        return source

    def _slide(self, client: Client, url: str, name: str) -> Source:
        suffix = _suffix(name)
        file = None if suffix == ".zarr" else client.look_up(url)
        if file is None:
            inside = self._below(client, url)
            if len(inside) != 1:
                raise SlideError(f"it is a folder that holds {len(inside)} slides instead of one")
            return inside[0]
        listing = {name: file}
        if suffix == ".mrxs":
            stem = without_suffix(name)
            data = client.listing(without_suffix(url), deep=False)
            return _mrxs(client, name, listing | {f"{stem}/{below}": each for below, each in data.items()})
        if _may_be_dicom(name) and not isinstance(client, WebClient):
            folder = url.rpartition("/")[0]
            series = self._series.get(folder, lambda: _dicom_series(client, folder, client.listing(folder, deep=False)))
            if name in series:
                return series[name]
        return _single_file(client, name, file)

    def _below(self, client: Client, root: str) -> list[Source]:
        """The slides below a prefix, in order of id."""
        folders: dict[str, Listing] = defaultdict(dict)  # the files directly in each, by name
        zarrs: dict[str, Listing] = defaultdict(dict)
        listing = client.listing(root)
        root_name = root.rpartition("/")[2]
        for path, file in listing.items():
            zarr = _zarr_around(path, root_name, listing)
            if zarr is None:
                folder, _, name = path.rpartition("/")
                folders[folder][name] = file
            elif is_zarr_content(path.removeprefix(zarr)):
                zarrs[zarr][path.removeprefix(zarr)] = file
        stores = _store_folders([*folders, *zarrs])

        def is_hidden(folder: str) -> bool:
            parts = folder.split("/")
            return any(part.startswith(".") or part == "__MACOSX" for part in parts) or f"{folder}/".startswith(stores)

        sources = []
        for zarr, files in zarrs.items():
            if not is_hidden(zarr):
                remote = RemoteSlide(f"{root}/{zarr}".rstrip("/"), files, True, client)
                sources.append(_source(zarr.rstrip("/") or root_name, remote))
        data_folders = {f"{without_suffix(path)}/".lower() for path in listing if path.lower().endswith(".mrxs")}
        wanted = [name for name in folders if not is_hidden(name) and not _is_inside(name.lower(), data_folders)]
        for found in in_parallel(lambda name: self._in_folder(client, root, name, folders), wanted, LOOKUPS_AT_ONCE):
            sources += found
        return sorted(sources, key=lambda source: source.id)

    def _in_folder(self, client: Client, root: str, folder: str, folders: dict[str, Listing]) -> list[Source]:
        """The slides directly in one folder below `root`."""
        files = {name: file for name, file in folders[folder].items() if not name.startswith(".")}
        url = f"{root}/{folder}".rstrip("/")
        if "slidedat.ini" in map(str.lower, files):
            own_name = url.rpartition("/")[2]
            problem = f"it is the data folder of an MRXS slide, and {own_name}.mrxs is not beside it"
            return [_refused(folder or own_name, url, problem)]
        series = _dicom_series(client, url, files, folder)
        sources = list(dict.fromkeys(series.values()))
        for name, file in files.items():
            path = f"{folder}/{name}" if folder else name
            suffix = _suffix(name)
            if name in series or (path in folders and not file.size):  # some tools mark a folder with an empty file
                continue
            if suffix == ".mrxs":
                stem = without_suffix(name)
                data = folders.get(without_suffix(path), {})
                sources.append(_mrxs(client, path, {name: file} | {f"{stem}/{n}": each for n, each in data.items()}))
            elif suffix in PICTURE_SUFFIXES and self.kind != "slides":
                self.pictures.append(path)
            elif suffix in SLIDE_SUFFIXES:
                sources.append(_single_file(client, path, file))
            else:
                self.ignored[suffix or name] += 1
        return sources


def _source(path: str, remote: RemoteSlide, problem: str | None = None) -> Source:
    return Source(without_suffix(path), Path(remote.url), problem=problem, remote=remote)


def _refused(path: str, url: str, problem: str) -> Source:
    return _source(path, RemoteSlide(url), problem)


def _of_files(client: Client, path: str, files: Listing, problem: str | None = None) -> Source:
    address = next(iter(files.values())).address
    url = public_url(address) if isinstance(client, WebClient) else address
    return _source(path, RemoteSlide(url, files, client=client), problem)


def _single_file(client: Client, path: str, file: RemoteFile) -> Source:
    is_vms = _suffix(path) in (".vms", ".vmu")
    problem = "a VMS or VMU slide cannot be read from a URL; copy its folder first" if is_vms else None
    return _of_files(client, path, {path.rpartition("/")[2]: file}, problem)


def _mrxs(client: Client, path: str, files: Listing) -> Source:
    data = {name: file for name, file in files.items() if "/" not in name or _suffix(name) in (".dat", ".ini")}
    return _of_files(client, path, data)


def _dicom_series(client: Client, url: str, files: Listing, folder: str = "") -> dict[str, Source]:
    """For each DICOM file directly in the folder at `url`, its slide. Ids start with `folder`."""
    names = [name for name, file in files.items() if _may_be_dicom(name) and (file.size or _suffix(name))]
    prefix = f"{folder}/" if folder else ""
    whole_folder = folder or url.rpartition("/")[2]
    try:
        uids = in_parallel(lambda name: _series_of(client, files[name]), names, LOOKUPS_AT_ONCE)
    except SlideError as error:  # any series here might lack that file, and with it its finest level
        problem = f"one of the files in its folder may be DICOM and cannot be read: {error}"
        return dict.fromkeys(names, _refused(whole_folder, url, problem))
    series: dict[str, Listing] = defaultdict(dict)
    for name, uid in zip(names, uids, strict=True):
        if uid:
            series[uid][name] = files[name]
    found: dict[str, Source] = {}
    for members in series.values():
        path = whole_folder if len(series) == 1 and len(members) > 1 else prefix + next(iter(members))
        found |= dict.fromkeys(members, _of_files(client, path, members))
    return found


def _series_of(client: Client, file: RemoteFile) -> str | None:
    """What the files of one slide share, or None if it is not DICOM. A damaged file is a slide by itself."""
    from pydicom.filereader import read_partial

    for size in DICOM_HEADER_BYTES:
        start = client.read(file, 0, min(size, file.size)).result()
        if start[128:132] != b"DICM":
            return file.address if _suffix(file.address) in DICOM_SUFFIXES else None
        stream = io.BytesIO(start)
        with suppress(Exception), quiet_parsers:  # the header may break off anywhere
            header = read_partial(stream, stop_when=lambda tag, *_: tag > SERIES_TAG)
            if stream.tell() < len(start):
                return str(header.SeriesInstanceUID)
    return file.address


def _may_be_dicom(name: str) -> bool:
    """DICOM files often have no suffix, or a number for one."""
    suffix = _suffix(name)
    is_named_so = suffix in DICOM_SUFFIXES or re.fullmatch(r"(\.\d+)?", suffix) is not None
    return is_named_so and not name.startswith(".") and name != "DICOMDIR"


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def _folders_above(path: str) -> list[str]:
    """The empty text, `a/` and `a/b/`, for `a/b/c`."""
    return ["", *(path[: found.end()] for found in re.finditer("/", path))]


def _is_inside(folder: str, others: set[str]) -> bool:
    return not others.isdisjoint(_folders_above(f"{folder}/"))


def _zarr_around(path: str, root_name: str, listing: Listing) -> str | None:
    """The outermost Zarr folder that holds this file."""
    for folder in _folders_above(path):
        is_named_so = (folder or f"{root_name}/").lower().endswith(".zarr/")
        if is_named_so or any(folder + name in listing for name in GROUP_FILES):
            return folder
    return None


def _store_folders(folders: list[str]) -> tuple[str, ...]:
    """The records and overlays of any store that lies among the slides."""
    known = {above for folder in folders for above in _folders_above(f"{folder}/")}
    stores = [folder for folder in known if all(f"{folder}{name}/" in known for name in STORE_FOLDERS)]
    return tuple(f"{store}{name}/" for store in stores for name in STORE_FOLDERS)
