"""Resolves kubeconfig files: `python -m gpuherd.kube.kubeconfig DESCRIPTOR CONTEXT FILE...`.

The official client's loader does the logging in. Merging is done here, because that loader lets
the last file choose the context, where kubectl lets the first.
"""

import logging
import os
import sys
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
from kubernetes.config.kube_config import KubeConfigLoader

from gpuherd.kube.credentials import LoadResult, RestConfig
from gpuherd.util.codec import encode
from gpuherd.util.documents import MAX_BYTES, normalize, parse_documents
from gpuherd.util.errors import InputError

_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class _Entry(msgspec.Struct):
    name: str
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None
    contexts: list[_Entry] | None = None


def load(paths: list[str], context_name: str) -> RestConfig:
    """Merges the kubeconfig files, and logs in with the named context, or else the current one."""
    files = {Path(path): _read(path) for path in paths}
    where = os.pathsep.join(paths)
    context_name = context_name or next(
        (file.current_context for file in files.values() if file.current_context), ""
    )
    if not context_name:
        raise InputError(f"{where}: current-context is not set; pass --context")

    def entry(kind: str, name: object) -> dict[str, Any]:
        for path, file in files.items():
            for candidate in getattr(file, f"{kind}s") or ():
                if candidate.name == name:
                    return _with_absolute_paths(getattr(candidate, kind) or {}, path.absolute().parent)
        raise InputError(f"{where}: {kind}s: none is named {name!r}")

    context = entry("context", context_name)
    cluster = entry("cluster", context.get("cluster"))
    user = entry("user", context["user"]) if context.get("user") else {}
    if not str(cluster.get("server")).startswith(("https://", "http://")):
        raise InputError(f"{where}: cluster {context['cluster']!r}: server must be an https:// address")
    if user.keys() & {"as", "as-groups"}:  # ignoring it would act with other rights than were meant
        raise InputError(f"{where}: user {context['user']!r}: impersonation (as) is not supported")
    try:
        return _log_in(cluster, user, str(context.get("namespace") or "default"))
    except Exception as error:  # the loader raises whatever a malformed field happens to cause
        raise InputError(f"{where}: context {context_name!r}: {' '.join(str(error).split())}") from error


def _read(path: str) -> _File:
    try:
        with Path(path).open("rb") as file:
            documents = parse_documents(file.read(MAX_BYTES + 1))
        return msgspec.convert(normalize(documents[0]) if documents else {}, _File)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not a kubeconfig: {error}") from error


def _with_absolute_paths(entry: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Resolves an entry's relative paths against the directory of the file that names them."""
    entry = entry | {key: str(directory / str(entry[key])) for key in _PATH_FIELDS if entry.get(key)}
    plugin = entry.get("exec")
    if isinstance(plugin, dict) and os.sep in str(plugin.get("command")):
        entry["exec"] = plugin | {"command": str(directory / str(plugin["command"]))}
    return {key: value for key, value in entry.items() if value is not None}


def _log_in(cluster: dict[str, Any], user: dict[str, Any], namespace: str) -> RestConfig:
    loader = KubeConfigLoader(
        {
            "current-context": "only",
            "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
            "clusters": [{"name": "only", "cluster": cluster}],
            "users": [{"name": "only", "user": user}],
        }
    )
    # The loader only logs an exec plugin's failure, and then carries on with no identity.
    failures = BufferingHandler(capacity=100)
    failures.setLevel(logging.ERROR)
    logging.getLogger().addHandler(failures)
    configuration = SimpleNamespace(api_key={}, ssl_ca_cert=None, cert_file=None, key_file=None)
    loader.load_and_set(configuration)
    if failures.buffer:
        raise InputError(f"its exec plugin failed: {failures.buffer[0].getMessage()}")
    expiry = getattr(loader, "expiry", None)
    return RestConfig(
        server=configuration.host,
        namespace=namespace,
        ca=_contents(configuration.ssl_ca_cert),
        insecure=cluster.get("insecure-skip-tls-verify") is True,
        server_name=cluster.get("tls-server-name") or None,
        proxy=cluster.get("proxy-url") or None,
        certificate_and_key=_contents(configuration.cert_file, configuration.key_file),
        authorization=next(iter(configuration.api_key.values()), "").strip(),
        token_file=user.get("tokenFile", ""),
        expires_at=expiry.timestamp() if expiry else None,
    )


def _contents(*paths: str | None) -> str:
    return "\n".join(Path(path).read_text("utf-8-sig") for path in paths if path)


def main(descriptor: str, context: str, *paths: str) -> None:
    """Writes a `LoadResult` to the file descriptor that the parent process passed."""
    try:
        result = LoadResult(config=load(list(paths), context))
    except InputError as error:
        result = LoadResult(error=str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    with os.fdopen(int(descriptor), "wb") as answer:
        answer.write(encode(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
