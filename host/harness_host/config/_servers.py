"""The servers that a config names: PostgreSQL and Temporal."""

import re
from pathlib import Path

from msgspec.structs import replace

from harness_host.config import _shape as shape
from harness_host.config._paths import resolve_path
from harness_host.config._places import mistake

_TEMPORAL = ("engine", "temporal")
_ADDRESS = re.compile(r"[^/@\s]+:[0-9]{1,5}")


def check_store(store: shape.StoreSettings) -> shape.StoreSettings:
    """The store's settings. No error quotes the URL, which can hold a password."""
    if store.url is None:
        return store
    # An empty variable must not mean SQLite, or each machine would quietly keep its own sessions.
    if not (url := store.url.strip()).startswith(("postgresql://", "postgres://")):
        problem = "it must begin with postgresql://" if url else "it is empty"
        raise mistake(("store", "url"), f"{problem}; for SQLite, leave it out")
    return replace(store, url=url)


def build_temporal(file: shape.ConfigFile, folder: Path) -> shape.TemporalSettings | None:
    """Temporal's settings, with the paths of its certificates made absolute."""
    if (temporal := file.engine.temporal) is None:
        return None
    if file.store.url is None:
        raise mistake(_TEMPORAL, "it needs store.url, since its workers must share their sessions")
    texts = {
        "address": temporal.address,
        "namespace": temporal.namespace,
        "taskQueue": temporal.task_queue,
        "apiKey": temporal.api_key,
    }
    for key, text in texts.items():
        if text is not None and not (text.strip() and text.strip().isprintable()):
            raise mistake((*_TEMPORAL, key), "it must be one line of text, and not be empty")
    # Without a port, the SDK would try that of HTTP.
    if not _ADDRESS.fullmatch(temporal.address.strip()):
        remedy = "write it as HOST:PORT, such as temporal:7233; for TLS, set tls: true"
        raise mistake((*_TEMPORAL, "address"), remedy)
    return replace(
        temporal,
        address=temporal.address.strip(),
        namespace=temporal.namespace.strip(),
        task_queue=temporal.task_queue.strip(),
        api_key=temporal.api_key and temporal.api_key.strip(),
        tls=_build_tls(temporal.tls, folder)
        if isinstance(temporal.tls, shape.Tls)
        else temporal.tls,
    )


def _build_tls(tls: shape.Tls, folder: Path) -> shape.Tls:
    if bool(tls.cert_file) != bool(tls.key_file):
        raise mistake((*_TEMPORAL, "tls"), "it needs both certFile and keyFile, or neither")
    return replace(
        tls,
        ca_file=tls.ca_file and resolve_path(tls.ca_file, folder),
        cert_file=tls.cert_file and resolve_path(tls.cert_file, folder),
        key_file=tls.key_file and resolve_path(tls.key_file, folder),
    )
