"""URLs as users give them. A signed URL's query, and a password before the host, are credentials."""

import re

SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
URL_IN_TEXT = re.compile(r"\b(https?|s3|gs|gcs|ftp):/", re.IGNORECASE)  # a Path keeps only one of the two slashes
LOGIN = re.compile(r"(:/{1,2})(?:[^\s/:@]*:[^\s@?]{0,256}|[^\s/:@?]*)@")
QUERY = re.compile(r"\?[^\s'\"]+")


def is_url(text: object) -> bool:
    """Whether `text` starts like `s3://` or `https://`."""
    return isinstance(text, str) and SCHEME.match(text) is not None


def public_url(url: str) -> str:
    """The URL without its login and its query. Only this form may be stored or shown."""
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.partition("?")[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def without_credentials(text: str) -> str:
    """A message without the logins and queries of any URLs that it quotes."""
    if not URL_IN_TEXT.search(text):
        return text
    return LOGIN.sub(r"\1", QUERY.sub("", text))
