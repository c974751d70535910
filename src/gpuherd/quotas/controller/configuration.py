"""Keeps the webhooks' certificate, and points the webhooks at the namespaces that have a quota."""

import logging
from collections.abc import Callable
from typing import Any

from msgspec import field

from gpuherd.apis.gpuherd.gpu_quota import GpuQuota
from gpuherd.apis.k8s.core import Secret
from gpuherd.apis.k8s.manifests import ValidatingWebhookConfiguration, WebhookConfiguration
from gpuherd.apis.k8s.meta import ApiObject
from gpuherd.extender.controller.certificates import issue_certificates
from gpuherd.kube.client import ListOptions
from gpuherd.kube.index import Index
from gpuherd.kube.informer import Informer
from gpuherd.kube.manager import Manager
from gpuherd.quotas.webhooks import Endpoint, Entry, mutating_entries, validating_entries
from gpuherd.util.tls import TlsKeyPair

log = logging.getLogger(__name__)

_KEYS = ("tls.crt", "tls.key", "ca.crt")
_HOST = "host"  # the Secret's key for the name in the certificate


class _Mutating(ApiObject, frozen=True):
    """A configuration with its entries whole, so that any edit of them shows."""

    api_version = WebhookConfiguration.api_version
    kind = WebhookConfiguration.kind
    plural = WebhookConfiguration.plural

    webhooks: list[dict[str, Any]] = field(default_factory=list)


class _Validating(_Mutating, frozen=True):
    kind = ValidatingWebhookConfiguration.kind
    plural = ValidatingWebhookConfiguration.plural


class WebhookReconciler:
    """Fills the Secret and the two webhook configurations, which the chart creates empty under one name."""

    def __init__(self, manager: Manager, name: str, endpoint: Endpoint, quotas: Index[GpuQuota]) -> None:
        self._name = name
        self._endpoint = endpoint
        self._quotas = quotas
        self._leader_client = manager.leader_client
        self._queue = manager.add_reconciler("the quotas' webhooks", self._reconcile)
        self._selected: frozenset[str] = frozenset()
        self.on_change: Callable[[str], None] = lambda _: None  # gets a namespace whose `problem` has changed
        named = f"metadata.name={name}"

        def watch(list_options: ListOptions[Any]) -> Informer[Any]:
            return manager.add_informer(Informer(manager.client, list_options, self._enqueue))

        self.secrets: Informer[Secret] = watch(ListOptions(Secret, manager.namespace, named))
        self._mutating: Informer[_Mutating] = watch(ListOptions(_Mutating, fields=named))
        self._validating: Informer[_Mutating] = watch(ListOptions(_Validating, fields=named))
        quotas.add_handler(self._enqueue)

    def key_pair(self) -> TlsKeyPair | None:
        """Returns the webhooks' key pair, or None until the Secret is filled."""
        for secret in self.secrets.items.values():
            if all(key in secret.data for key in _KEYS):
                return TlsKeyPair(*(secret.data[key] for key in _KEYS))
        return None

    def problem(self, namespace: str) -> str:
        """Returns why the namespace's new pods do not reach the webhooks, or an empty string."""
        for informer in (self.secrets, self._mutating, self._validating):
            if not informer.items:
                return f"{informer.list_options.kind.kind} {self._name} is missing"
        return "" if namespace in self._selected else "the webhooks do not select the namespace yet"

    def _enqueue(self, _: object) -> None:
        self._queue.add(self._name)

    async def _reconcile(self, _: str) -> None:
        host = self._endpoint.host
        for secret in list(self.secrets.items.values()):
            if not self.key_pair() or secret.data.get(_HOST) != host.encode():
                issued = await issue_certificates(host)
                data = {key: issued[key] for key in _KEYS} | {_HOST: host.encode()}
                self.secrets.store_write(await self._leader_client().json_patch(secret, {"/data": data}))
                log.info("made the certificate in Secret %s", secret.key)
        key_pair = self.key_pair()
        namespaces = frozenset(self._quotas.values)
        # Without the Secret the replicas still serve their last certificate, so the entries can stay.
        if key_pair or not namespaces:
            ca = key_pair.client_ca if key_pair else b""
            await self._write(self._mutating, mutating_entries(namespaces, self._endpoint, ca))
            await self._write(self._validating, validating_entries(namespaces, self._endpoint, ca))
        is_complete = key_pair and self._mutating.items and self._validating.items
        before, self._selected = self._selected, namespaces if is_complete else frozenset()
        for namespace in before ^ self._selected:
            self.on_change(namespace)

    async def _write(self, informer: Informer[_Mutating], entries: list[Entry]) -> None:
        for configuration in list(informer.items.values()):
            if not _has_all(configuration.webhooks, entries):
                patched = await self._leader_client().json_patch(configuration, {"/webhooks": entries})
                informer.store_write(patched)


def _has_all(stored: list[Entry], wanted: list[Entry]) -> bool:
    """Returns whether the stored entries have the wanted fields.

    Others may add fields, and AKS adds expressions to each namespaceSelector. To undo that would never end.
    """

    def has(entry: Entry, key: str, value: Any) -> bool:
        if key != "namespaceSelector":
            return bool(entry.get(key) == value)
        return value["matchExpressions"][0] in entry.get(key, {}).get("matchExpressions", ())

    return len(stored) == len(wanted) and all(
        has(entry, key, value)
        for entry, model in zip(stored, wanted, strict=True)
        for key, value in model.items()
    )
