"""Asking the API server what an account may do."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from gpuherd.apis.gpuherd.rbac import Permission, describe_missing
from gpuherd.kube.client import Client
from gpuherd.kube.errors import ApiError, KubeError
from gpuherd.util.backoff import Backoff
from gpuherd.util.codec import Record

log = logging.getLogger(__name__)

_AUTHORIZATION = "authorization.k8s.io/v1"
# A rules review needs a namespace. No namespace can have this name, so only cluster-wide rules apply.
_NOWHERE = "-"
_LONGEST_PAUSE = 60.0


class _ReviewStatus(Record, frozen=True):
    allowed: bool


class _Granted(Record, frozen=True):
    verbs: tuple[str, ...]
    api_groups: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    resource_names: tuple[str, ...] = ()

    def covers(self, wanted: Permission) -> bool:
        any_parent = "*/" + wanted.resource.partition("/")[2]
        return (
            not {wanted.verb, "*"}.isdisjoint(self.verbs)
            and not {wanted.group, "*"}.isdisjoint(self.api_groups)
            and not {wanted.resource, any_parent, "*"}.isdisjoint(self.resources)
            and (not self.resource_names or wanted.name in self.resource_names)
        )


class _Rules(Record, frozen=True):
    resource_rules: tuple[_Granted, ...] | None = None
    incomplete: bool = False  # an authorizer, such as a cloud's, cannot list what it grants


class _User(Record, frozen=True):
    username: str


class _Identity(Record, frozen=True):
    user_info: _User


async def user_name(client: Client) -> str:
    """Returns the caller's user name, or "someone" if the cluster forbids asking for it."""
    try:
        return (
            await client.review("authentication.k8s.io/v1", "SelfSubjectReview", None, _Identity)
        ).user_info.username
    except ApiError as error:
        if not error.forbidden:
            raise
        return "someone"


async def is_allowed(client: Client, wanted: Permission, namespace: str, account: str | None = None) -> bool:
    """Returns whether the service `account` of that namespace, or else the caller, has a permission."""
    resource, _, subresource = wanted.resource.partition("/")
    attributes = {
        "verb": wanted.verb,
        "group": wanted.group,
        "resource": resource,
        "subresource": subresource,
        "name": wanted.name,
        "namespace": namespace if wanted.namespaced else "",
    }
    kind, spec = "SelfSubjectAccessReview", dict[str, object](resourceAttributes=attributes)
    if account:
        kind = "SubjectAccessReview"
        spec["user"] = f"system:serviceaccount:{namespace}:{account}"
        spec["groups"] = [
            "system:authenticated",
            "system:serviceaccounts",
            f"system:serviceaccounts:{namespace}",
        ]
    return (await client.review(_AUTHORIZATION, kind, spec, _ReviewStatus)).allowed


async def missing_permissions(
    client: Client, wanted: Sequence[Permission], namespace: str
) -> list[Permission]:
    """Returns the wanted permissions that the caller lacks.

    One request lists the caller's rules. A review of each permission would cost a fleet ten times as many
    requests, so that is done only if the list is incomplete.
    """
    rules = {
        namespaced: await client.review(
            _AUTHORIZATION,
            "SelfSubjectRulesReview",
            {"namespace": namespace if namespaced else _NOWHERE},
            _Rules,
        )
        for namespaced in {permission.namespaced for permission in wanted}
    }
    missing = []
    for permission in wanted:
        listed = rules[permission.namespaced]
        if any(rule.covers(permission) for rule in listed.resource_rules or ()):
            continue
        if not (listed.incomplete and await is_allowed(client, permission, namespace)):
            missing.append(permission)
    return missing


class PermissionCheck:
    """Checks that the program has the RBAC permissions that it needs.

    The check runs at start, after any forbidden request, and repeatedly while a permission is missing.
    `refusal` describes the missing permissions, and `on_result` is called after each check.
    """

    def __init__(
        self, client: Client, wanted: Sequence[Permission], namespace: str, on_result: Callable[[], None]
    ) -> None:
        self.checked = asyncio.Event()
        self.refusal = ""
        self._client = client
        self._wanted = wanted
        self._namespace = namespace
        self._on_result = on_result
        self._user = ""

    @property
    def why_unready(self) -> str:
        """Why the permissions keep the program from being ready, or an empty string."""
        return self.refusal if self.checked.is_set() else "its permissions have yet to be checked"

    async def run(self) -> None:
        """Checks until cancelled, or returns if the cluster forbids access reviews."""
        backoff = Backoff(first=1.0, limit=_LONGEST_PAUSE)
        while True:
            self._client.forbidden.clear()
            try:
                self._set_result(await self._check())
            except KubeError as error:
                log.warning("cannot check its permissions: %s", error)
                if isinstance(error, ApiError) and error.forbidden:
                    self._set_result(
                        ""
                    )  # a cluster may forbid reviews; each request then reports its own failure
                    return
                await asyncio.sleep(backoff.next(error.retry_after))
                continue
            await asyncio.sleep(backoff.next())  # also after a pass: admission can refuse what RBAC allows
            if not self.refusal and not self._client.forbidden.is_set():
                backoff.reset()
                await self._client.forbidden.wait()

    async def _check(self) -> str:
        if not (missing := await missing_permissions(self._client, self._wanted, self._namespace)):
            return ""
        self._user = self._user or await user_name(self._client)
        return describe_missing(self._user, missing, self._namespace)

    def _set_result(self, missing: str) -> None:
        if missing and missing != self.refusal:
            log.error("not ready: %s; `gpuherd doctor` gives the fix", missing)
        elif self.refusal and not missing:
            log.info("no permission is missing any more")
        self.refusal = missing
        self.checked.set()
        self._on_result()
