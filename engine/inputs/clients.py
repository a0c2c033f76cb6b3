"""Ask S3, Google Cloud Storage and web servers for files, through fsspec.

No library's own message is passed on, since it may quote a signed URL or a header that holds a key.
"""

import logging
import os
import re
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from slidewise.engine.core.errors import SlideError, SlidewiseError, missing_extra
from slidewise.engine.core.urls import public_url

RETRY_WAITS_S = (0.2, 0.5, 1, 2, 4, 8, 15)
REQUEST_S = 300  # the longest that one part of a file may take
SILENCE_S = 30
CONNECTIONS = 64
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
URL_SIGNS = "%/:=&?~+!$,;'@()*[]"  # these stay as they are typed, since a signature covers their spelling
UNCACHED = {"skip_instance_cache": True, "use_listings_cache": False}
GCLOUD_LOGIN = "application_default_credentials.json"
CHANGED = "it changed while it was being fetched; run the command again"

T = TypeVar("T")


class UnreachableError(SlideError):
    """A request failed each time that it was made."""


@dataclass(frozen=True)
class RemoteFile:
    """One object in a bucket or on a web server, as it was when it was listed."""

    address: str = field(repr=False)  # with any credentials
    size: int
    version: str | None  # the server's name for this content, such as an ETag


class Client:
    """One service. Its requests run on fsspec's own thread, and one that fails in passing is made again."""

    refusal_advice = ""

    def __init__(self, files: Any) -> None:
        import asyncio  # slow to import, and only slides at URLs need it

        self.files = files  # an asynchronous fsspec file system
        self._connections = asyncio.Semaphore(CONNECTIONS)

    def look_up(self, address: str) -> RemoteFile | None:
        """The file at `address`, or None for a folder."""
        return self._request(partial(self._look_up, address), REQUEST_S).result()

    def listing(self, address: str, deep: bool = True) -> dict[str, RemoteFile]:
        """The files in a folder, by their paths below it. With `deep`, those in its folders too."""
        return self._request(partial(self._listing, address.rstrip("/"), deep), None).result()

    def read(self, file: RemoteFile, start: int, stop: int) -> Future[bytes]:
        """Start to fetch the bytes from `start` up to `stop`."""

        async def read_whole_part() -> bytes:
            content = await self._read(file, start, stop) if stop > start else b""
            if len(content) != stop - start:
                raise SlideError(CHANGED)
            return content

        return self._request(read_whole_part, REQUEST_S)

    async def _look_up(self, address: str) -> RemoteFile | None:
        raise NotImplementedError

    async def _listing(self, address: str, deep: bool) -> dict[str, RemoteFile]:
        raise NotImplementedError

    async def _read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        raise NotImplementedError

    def _request(self, ask: Callable[[], Awaitable[T]], timeout_s: float | None) -> Future[T]:
        import asyncio

        return asyncio.run_coroutine_threadsafe(self._retrying(ask, timeout_s), self.files.loop)

    async def _retrying(self, ask: Callable[[], Awaitable[T]], timeout_s: float | None) -> T:
        import asyncio

        for wait_s in (0, *RETRY_WAITS_S):
            await asyncio.sleep(wait_s)
            try:
                async with self._connections, asyncio.timeout(timeout_s):
                    return await ask()
            except SlideError:
                raise
            except Exception as error:
                status, fault = _describe(error)
            if status == 404:
                raise SlideError(f"it does not exist ({fault})")
            if status == 416:
                raise SlideError(CHANGED)
            if status and status not in PASSING_STATUSES:
                advice = self.refusal_advice if status in (400, 401, 403) else ""
                raise SlideError(f"access to it was refused ({fault}){advice}")
        raise UnreachableError(f"it could not be fetched in {len(RETRY_WAITS_S) + 1} attempts ({fault})")


class BucketClient(Client):
    """S3 or Google Cloud Storage."""

    def __init__(self, files: Any, anonymous: bool) -> None:
        super().__init__(files)
        self.refusal_advice = "; no credentials were found, so none were sent" if anonymous else ""

    async def _look_up(self, address: str) -> RemoteFile | None:
        try:
            found = await self.files._info(address)
        except PermissionError:  # S3 gives its reason only when it is asked for content
            await self.files._cat_file(address, start=0, end=1)
            raise
        return self._file(address, found) if found["type"] == "file" else None

    async def _listing(self, address: str, deep: bool) -> dict[str, RemoteFile]:
        if deep:
            entries = list((await self.files._find(address, detail=True)).values())
        else:
            entries = await self.files._ls(address, detail=True)
        prefix = address.partition("://")[2] + "/"
        found = {}
        for entry in entries:
            name = entry["name"]
            if entry["type"] == "file" and name.startswith(prefix) and not name.endswith("/"):
                below = name.removeprefix(prefix)
                found[below] = self._file(f"{address}/{below}", entry)
        return dict(sorted(found.items()))

    async def _read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        return await self.files._cat_file(file.address, start=start, end=stop)

    def _file(self, address: str, entry: dict[str, Any]) -> RemoteFile:
        version = str(entry.get("ETag") or entry.get("generation") or "").strip('"')
        return RemoteFile(address, entry["size"], version or None)


class WebClient(Client):
    """A web server. It is only ever sent GET, since a URL is signed for one method."""

    refusal_advice = "; if its URL is signed, the signature may have expired"

    async def _look_up(self, address: str) -> RemoteFile:
        async with await self._get(address, 0, 1) as response:
            if response.status == 416 or response.content_length == 0:
                return RemoteFile(address, 0, None)
            size = self._size_of_whole(response)
            await response.read()
            return RemoteFile(address, size, response.headers.get("ETag") or response.headers.get("Last-Modified"))

    async def _listing(self, address: str, deep: bool) -> dict[str, RemoteFile]:
        raise SlideError("a web server's folders cannot be listed; name single files, or use an s3:// or gs:// URL")

    async def _read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        async with await self._get(file.address, start, stop) as response:
            if self._size_of_whole(response) != file.size:
                raise SlideError(CHANGED)
            return await response.read()

    async def _get(self, address: str, start: int, stop: int) -> Any:
        """fsspec's own calls log the whole URL, and take the whole file for a part where a server sends that."""
        session = await self.files.set_session()
        url = self.files.encode_url(quote(address, URL_SIGNS))
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = await session.get(url, headers=self.files.kwargs.get("headers", {}) | headers)
        if response.status != 416:
            response.raise_for_status()
        return response

    def _size_of_whole(self, response: Any) -> int:
        if response.content_type == "text/html":
            raise SlideError("the server sent a web page in its place, as it would to ask for a login")
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
        if not size.isdecimal():
            raise SlideError("its server does not send parts of files (Range requests); download it first")
        return int(size)


class Clients:
    """The services that one command's inputs name. Each reads its credentials when it is first needed."""

    def __init__(self) -> None:
        self._clients: dict[Callable[[], Client], Client] = {}
        self._lock = threading.Lock()

    def of(self, url: str) -> Client:
        """The client for a URL that `checked_url` has passed."""
        scheme = url.partition("://")[0]
        connect, extra = SERVICES[scheme]
        with self._lock:
            if connect not in self._clients:
                try:
                    self._clients[connect] = connect()
                except ImportError as error:
                    raise missing_extra(str(error.name), extra) from error
                except Exception as error:
                    raise SlidewiseError(
                        f"The credentials or settings for {scheme}:// cannot be used ({type(error).__name__})."
                    ) from None
            return self._clients[connect]


def checked_url(url: str) -> str:
    """The URL with its scheme in lower case. One that cannot be used is refused without being quoted."""
    scheme, _, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if scheme not in SERVICES:
        raise SlidewiseError(f"{scheme}:// URLs are not supported. Use s3://, gs:// or https://, or mount the storage.")
    url = f"{scheme}://{rest}"
    if scheme in ("http", "https"):
        host = public_url(url).split("/")[2]
        _, colon, port = host.rpartition("]")[2].partition(":")
        # Where a sign in a password ends the host early, the user's name would be taken for the host.
        authority = re.split("[/?#]", rest)[0]
        has_cut_login = "@" not in authority and re.match(r"[^/]*#.*@|[^/?#.]*:\d+[/?].*@", rest)
        if not host or (colon and not port.isdecimal()) or has_cut_login:
            raise SlidewiseError(
                f"An {scheme}:// URL has no valid host. In a password, write / as %2F, ? as %3F and # as %23. "
                "In a path, write @ as %40."
            )
        url = url.partition("#")[0]  # which is never sent, and may hold a token
    elif rest[:1] in ("", "/") or "?" in rest or {":", "@"} & set(rest.partition("/")[0]):
        raise SlidewiseError(f"A bucket's URL is {scheme}://BUCKET/PATH, with no key before it and no query after it.")
    return url


def aws_session(profile: str | None) -> Any:
    """Finds credentials as AWS's own tools do, but asks the cloud's metadata address only where the user allows it."""
    from aiobotocore.session import AioSession

    session = AioSession(profile=profile)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    return session


def _connect_s3() -> Client:
    from fsspec.asyn import get_loop, sync
    from fsspec.config import conf
    from s3fs import S3FileSystem

    for name in ("botocore", "aiobotocore"):  # at DEBUG they write out each request's headers
        logger = logging.getLogger(name)
        logger.setLevel(logger.level or max(logger.getEffectiveLevel(), logging.INFO))
    own = conf.get("s3", {})
    session = aws_session(own.get("profile"))
    anonymous = bool(own.get("anon")) or not (own.get("key") or sync(get_loop(), session.get_credentials))
    config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}, "read_timeout": SILENCE_S}
    config |= own.get("config_kwargs", {})
    files = S3FileSystem(anon=anonymous, session=session, config_kwargs=config, **UNCACHED)
    files.retries = 1
    return BucketClient(files, anonymous)


def _connect_google() -> Client:
    """gcsfs would ask the metadata address for credentials, and also for its own usage statistics."""
    from fsspec.config import conf
    from gcsfs.core import GCSFileSystem  # the package's default class also calls a second service

    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # or each refusal prints a traceback
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    has_key = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or os.access(gcloud / GCLOUD_LOGIN, os.F_OK)
    own = conf.get("gs", {}) | conf.get("gcs", {})
    token = own.get("token") or ("google_default" if has_key else "anon")
    was_set = "NO_GCE_CHECK" in os.environ
    os.environ.setdefault("NO_GCE_CHECK", "true")
    try:
        return BucketClient(GCSFileSystem(token=token, access="read_only", **UNCACHED), token == "anon")
    finally:
        if not was_set:  # the caller's other Google clients may need that address
            del os.environ["NO_GCE_CHECK"]


def _connect_web() -> Client:
    from aiohttp import ClientTimeout
    from fsspec.implementations.http import HTTPFileSystem

    timeout = ClientTimeout(sock_connect=SILENCE_S, sock_read=SILENCE_S)
    options = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    return WebClient(HTTPFileSystem(encoded=True, client_kwargs=options, **UNCACHED))


def _describe(error: Exception) -> tuple[int | None, str]:
    """The HTTP status behind a library's error, if a server answered, and a few words that hold no secret."""
    answer = getattr(error.__cause__, "response", None)
    if isinstance(answer, dict):  # botocore's
        status = answer["ResponseMetadata"]["HTTPStatusCode"]
        code = answer["Error"].get("Code", "")
        return status, f"HTTP {status}, {code}" if code.isalpha() else f"HTTP {status}"
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(error, FileNotFoundError):
        status = 404
    elif str(error).startswith("Forbidden"):  # gcsfs's
        status = 403
    return (status, f"HTTP {status}") if isinstance(status, int) else (None, type(error).__name__)


SERVICES = {  # by scheme: how to connect, and the extra that brings the library
    "s3": (_connect_s3, "s3"),
    "gs": (_connect_google, "gs"),
    "https": (_connect_web, "https"),
    "http": (_connect_web, "https"),
}
