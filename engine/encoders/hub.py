"""The files of one commit of a repository on the Hugging Face hub, or of a copy of one on disk.

A cached file is used without asking the hub anything.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.encoders.spec import HF, HubWeights, split_part

USUAL_FILES = ("model.safetensors", "pytorch_model.bin")
SHARD_LIST = "model.safetensors.index.json"
OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)  # the hub's client waits and asks again

# The environment variable of this name is read at import, which may be long past.
constants.HF_HUB_DISABLE_TELEMETRY = True


class Repository:
    """A folder that holds a model's weights and configuration.

    Args:
        name: The folder's path.
    """

    commit = ""  # known once a file has been found, and only on the hub
    file = ""  # the weights, where they are not under a usual name
    part = ""  # which of that file's networks is meant

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, *names: str) -> Path | None:
        """The local path of the first of these files that it has."""
        paths = (Path(self.name, name) for name in names)
        with reading(self.name):
            return next((path for path in paths if path.is_file()), None)

    def config(self, name: str) -> dict[str, Any]:
        """The contents of one of its JSON files. Empty if it has no such file."""
        path = self.find(name)
        try:
            with reading(path or name):
                config = json.loads(path.read_bytes()) if path else {}
        except (RecursionError, ValueError) as error:
            raise SlidewiseError(f"The {name} of {self.name} is not valid JSON: {error}") from error
        return config if isinstance(config, dict) else {}

    def weights(self, usual: tuple[str, ...] = USUAL_FILES) -> list[Path]:
        """The file of weights, or its shards."""
        path = self.find(self.file) if self.file else self.find(*usual, SHARD_LIST)
        if not path:
            wanted = self.file or " or ".join(usual)
            raise SlidewiseError(f"{self.name} has no {wanted}. Name its weights as NAME@{self._address()}/FILE.")
        if path.name != SHARD_LIST:
            return [path]
        listed = self.config(SHARD_LIST).get("weight_map")
        names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
        shards = [self.find(name) for name in names if "/" not in name]
        if not names or len(shards) < len(names) or None in shards:
            raise SlidewiseError(f"{self.name} lacks some of the files that its {SHARD_LIST} should list.")
        return list(filter(None, shards))

    def _address(self) -> str:
        return self.name


class HubRepository(Repository):
    """A repository on the hub. All its files come from one commit.

    Args:
        source: The repository, with any file and revision that the user has named.
        pin: The commit to download where the user has named none. By default, the newest.
    """

    def __init__(self, source: HubWeights, pin: str = "") -> None:
        super().__init__(source.repo)
        file, self.part = split_part(Path(source.file))
        self.file = file.as_posix() if source.file else ""
        self.revision = source.revision or self._cached_revision(pin) or pin or "main"

    def find(self, *names: str) -> Path | None:
        """The first of these files that is cached, or else that the repository has."""
        name = names[0]
        try:
            cached = {name: try_to_load_from_cache(self.name, name, revision=self.revision) for name in names}
            for name, entry in cached.items():
                if isinstance(entry, str):
                    return self._found(name, entry)
            for name, entry in cached.items():
                if entry is None:  # Any other value records that the repository lacks the file.
                    with suppress(errors.RemoteEntryNotFoundError):
                        return self._found(name, self._download(name))
        except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
            raise SlidewiseError(self._explain(name, error)) from error
        return None

    def _found(self, name: str, path: str) -> Path:
        self.commit = Path(path).parents[name.count("/")].name
        self.revision = self.commit  # the branch may move before the next file is fetched
        return Path(path)

    def _cached_revision(self, pin: str) -> str | None:
        """The commit whose weights are on disk.

        Fetching any file of a newer commit moves the cache's `main` to it, and leaves the weights at the old one.
        """
        names = (self.file,) if self.file else (*USUAL_FILES, SHARD_LIST, *OPEN_CLIP_FILES)
        cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model"))
        with reading(cache):
            held = {}
            for snapshot in sorted(cache.glob("snapshots/*")):
                files = [snapshot / name for name in names if (snapshot / name).is_file()]
                if files:
                    held[snapshot.name] = files[0].resolve()
            refs = {ref.name: ref.read_text() for ref in cache.glob("refs/**/*") if ref.is_file()}
        for commit in (pin, refs.get("main")):
            if commit in held:
                return commit
        # Weights that were fetched for another branch or a tag were never `main`'s.
        earlier = {commit: file for commit, file in held.items() if "main" in refs and commit not in refs.values()}
        if len(set(earlier.values())) > 1:
            raise SlidewiseError(
                f"The hub's cache holds different weights of {self.name}, from the commits {' and '.join(earlier)}, "
                f"and none of its newest. Name one as {self._address()}:COMMIT, or run `hf download {self.name}`."
            )
        return next(iter(earlier), None)

    def _download(self, name: str) -> str:
        """Ask once before downloading, because the download retries an unreachable hub at length."""
        url = hf_hub_url(self.name, name, revision=self.revision)
        try:
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.RemoteEntryNotFoundError:
            pass  # The download finds that too, and notes it in the cache.
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in PASSING_STATUSES:
                raise
        return hf_hub_download(self.name, name, revision=self.revision)

    def _address(self) -> str:
        return f"{HF}{self.name}"

    def _explain(self, name: str, error: BaseException) -> str:
        repo = self.name
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{repo} is gated. Ask for access at https://huggingface.co/{repo}; "
                "once it is granted, run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"The hub has no repository {repo}. If it is private, run `hf auth login` or set HF_TOKEN."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{repo} has no revision {self.revision}. For its newest, write {self._address()}:main."
        if isinstance(error, errors.HfHubHTTPError):
            cause = f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
        else:
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        revision = "" if self.revision == "main" else f" --revision {self.revision}"
        if name.endswith(".json"):
            return (
                f"Cannot download the {name} of {repo}: {cause}. The weights alone do not say how tiles are prepared "
                f"for them. Where there is a network, run `hf download {repo} {name}{revision}`, and copy the cache."
            )
        return (
            f"Cannot download {repo}: {cause}. Where there is a network, run `hf download {repo}{revision}`. Then copy "
            "the cache, or copy the repository's files to a folder and use NAME@FOLDER (hf:./FOLDER for an hf: name)."
        )


def open_repository(place: HubWeights | Path, pin: str = "") -> Repository:
    """A repository on the hub or on disk. `pin` is the commit to download unless `place` names one."""
    if isinstance(place, HubWeights):
        return HubRepository(place, pin)
    with reading(place):
        if not place.is_dir():
            raise SlidewiseError(f"{place} is not a folder. It should hold a model's weights and its config.json.")
    return Repository(str(place.absolute()))
