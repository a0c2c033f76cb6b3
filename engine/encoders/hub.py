"""Files from the Hugging Face hub. A cached file is used without asking the hub anything."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.spec import HubWeights

USUAL_FILES = ("model.safetensors", "pytorch_model.bin")

# The environment variable of this name is read at import, which may be long past.
constants.HF_HUB_DISABLE_TELEMETRY = True


def fetch_weights(source: HubWeights) -> Path:
    """The local path of a repository's weights."""
    names = (source.file,) if source.file else USUAL_FILES
    path = _fetch(source.repo, names)
    if path:
        return path
    raise SlidewiseError(f"{source.repo} has no {' or '.join(names)}. Name its weights as hf:{source.repo}/FILE.")


def fetch_timm_config(repo: str) -> dict[str, Any] | None:
    """A repository's `config.json`, if it has one and timm wrote it."""
    path = _fetch(repo, ("config.json",))
    try:
        config = json.loads(path.read_bytes()) if path else None
    except ValueError as error:
        raise SlidewiseError(f"The config.json of {repo} is not valid JSON: {error}") from error
    return config if isinstance(config, dict) and "architecture" in config else None


def _fetch(repo: str, names: tuple[str, ...]) -> Path | None:
    """The first of these files that is cached, or else that the repository has."""
    try:
        cached = {name: try_to_load_from_cache(repo, name) for name in names}
        for entry in cached.values():
            if isinstance(entry, str):
                return Path(entry)
        for name, entry in cached.items():
            if entry is None:  # Any other value records that the repository lacks the file.
                with suppress(errors.RemoteEntryNotFoundError):
                    return _download(repo, name)
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        raise SlidewiseError(_explain(repo, error)) from error
    return None


def _download(repo: str, name: str) -> Path:
    """Ask once before downloading, because the download retries an unreachable hub at length."""
    with suppress(errors.RemoteEntryNotFoundError):  # The download finds that too, and notes it in the cache.
        get_hf_file_metadata(hf_hub_url(repo, name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return Path(hf_hub_download(repo, name))


def _explain(repo: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Ask for access at https://huggingface.co/{repo}; "
            "once it is granted, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"The hub has no repository {repo}. If it is private, run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.HfHubHTTPError):
        cause = f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
    else:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return f"Cannot download {repo}: {cause}. With a copy of the weights on disk, use NAME@FILE."
