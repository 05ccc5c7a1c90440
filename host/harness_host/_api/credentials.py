"""The credentials of the servers that a config names, which no agent or log may have."""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from harness_host.config import Config, Tls

_IN_USER_PART = re.compile(r"[^/]*//[^:@/]*:([^@/]*)@")
_PASSWORD_AND_OPTIONS = re.compile(r":[^@/]*@|\?.*")
_OPTION = re.compile(r"[?&]([a-z]+)=([^&]*)")
_LIBPQ_FILES = ("~/.pgpass", "~/.pg_service.conf", "~/.postgresql/postgresql.key")
_LIBPQ_FILE_VARIABLES = ("PGPASSFILE", "PGSERVICEFILE", "PGSSLKEY")


def server_secrets(config: Config) -> Iterator[str | None]:
    """Temporal's API key, and PostgreSQL's passwords, both as the URL has them and decoded.

    A password such as `postgres`, or the user's name, is left out. Masking a plain word would
    garble the prompts that have it, and each error that names the database would give it away.
    """
    if config.temporal:
        yield config.temporal.api_key
    if url := config.store.url:
        written = _options(url, "password", "sslpassword")
        if match := _IN_USER_PART.match(url):
            written.append(match[1])
        passwords = (*written, *map(unquote, written), os.environ.get("PGPASSWORD", ""))
        plain = unquote(f"postgresql password {_PASSWORD_AND_OPTIONS.sub(' ', url)}")
        yield from (password for password in passwords if password not in plain)


def server_key_files(config: Config) -> Iterator[str | None]:
    """The files from which the clients may read a password or a private key."""
    if config.temporal and isinstance(config.temporal.tls, Tls):
        yield config.temporal.tls.key_file
    if url := config.store.url:
        yield from map(unquote, _options(url, "passfile", "sslkey"))
        yield from map(os.environ.get, _LIBPQ_FILE_VARIABLES)
        yield from map(os.path.expanduser, _LIBPQ_FILES)


def _options(url: str, *names: str) -> list[str]:
    return [value for name, value in _OPTION.findall(url) if name in names]
