"""What a pool reports, summed up from its nodes."""

from collections.abc import Mapping, Sequence, Set
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from gpuherd.accounting.availability import health_of
from gpuherd.apis.gpuherd.conditions import CONFLICT, DEGRADED, READY, SHARING
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, GpuPoolStatus, PoolSettings
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec
from gpuherd.apis.k8s.meta import Condition, condition, find_condition, set_transition_times
from gpuherd.pools.membership import settings_of
from gpuherd.util.text import and_more

WAITING = condition(READY, False, "WaitingForAgent", "its agent has not reported on these settings")

_settings = attrgetter(*(name for name in PoolSettings.__struct_fields__ if name != "mode"))


class PoolNode(NamedTuple):
    """A node that a pool selects."""

    name: str
    herd_node: HerdNode | None
    pools: tuple[str, ...]  # all the pools that select the node


def pool_status(
    pool: GpuPool,
    members: Sequence[PoolNode],
    now: datetime,
    overrides: Sequence[Condition] = (),
    agentless: Set[str] = frozenset(),
) -> GpuPoolStatus:
    """Returns the pool's status, summed up from its nodes' reports.

    `overrides` are the controller's own conditions, which replace those of the same type. A pool with no
    selector does not wait for the `agentless` nodes.
    """
    members = sorted(members, key=lambda member: member.name)
    contested = {
        member.name: condition(
            CONFLICT, True, "NodesInSeveralPools", f"selected by {' and '.join(member.pools)}"
        )
        for member in members
        if len(member.pools) > 1
    }
    wanted = settings_of(pool)
    reports = {
        member.name: _node_conditions(pool, wanted, member.herd_node)
        for member in members
        if member.name not in contested
    }

    def nodes_where(type_: str, status: str) -> dict[str, Condition]:
        by_node = {name: find_condition(conditions, type_) for name, conditions in reports.items()}
        return {
            name: condition for name, condition in by_node.items() if condition and condition.status == status
        }

    silent = nodes_where(READY, "Unknown")
    unready = contested | nodes_where(READY, "False")
    excused = set() if pool.spec.node_selector else agentless - contested.keys()
    blocking = {name: condition for name, condition in unready.items() if name not in excused}
    ready_reason = "Observing" if pool.spec.mode == "Observe" else "NodesReady"
    conditions = [
        summary(READY, False, blocking)
        or _unknown(READY, silent)
        or condition(READY, True, ready_reason if members else "NoNodes"),
        summary(CONFLICT, True, contested) or condition(CONFLICT, False, "NoConflict"),
        summary(DEGRADED, True, nodes_where(DEGRADED, "True"))
        or _unknown(DEGRADED, silent)
        or condition(DEGRADED, False, "NoProblems"),
    ]
    if sharing := summary(SHARING, False, nodes_where(SHARING, "False")):
        conditions.append(sharing)
    elif nodes_where(SHARING, "True"):
        conditions.append(condition(SHARING, True, "SharesOffered"))
    own = [node for _, node, _ in members if node and node.spec.pool == pool.name]
    return GpuPoolStatus(
        observed_generation=pool.metadata.generation,
        nodes=len(members),
        ready_nodes=len(members) - len(unready) - len(silent),
        gpus=sum(health_of(node, gpu) == "Healthy" for node in own for gpu in node.status.gpus),
        conditions=set_transition_times(
            _overridden(conditions, overrides), pool.status.conditions if pool.status else (), now
        ),
    )


def without_agent(nodes: Mapping[str, HerdNode | None]) -> set[str]:
    """Returns the nodes that seem meant to have no agent, such as Windows nodes.

    A pool with no selector cannot avoid such nodes, so it does not wait for them. If no node at all has an
    agent, something is wrong, and the result is empty.
    """
    agentless = {name for name, node in nodes.items() if not (node and node.status.conditions)}
    return set() if len(agentless) == len(nodes) else agentless


def with_condition(pool: GpuPool, new: Condition, now: datetime) -> GpuPoolStatus:
    """Returns the pool's status with one condition set, for a controller that cannot compute the rest."""
    old = pool.status or GpuPoolStatus(observed_generation=0, nodes=0, ready_nodes=0, gpus=0)
    conditions = set_transition_times(_overridden(old.conditions, [new]), old.conditions, now)
    return replace(old, observed_generation=pool.metadata.generation, conditions=conditions)


def _overridden(conditions: Sequence[Condition], overrides: Sequence[Condition]) -> list[Condition]:
    return list({condition.type: condition for condition in (*conditions, *overrides)}.values())


def _node_conditions(pool: GpuPool, wanted: HerdNodeSpec, node: HerdNode | None) -> tuple[Condition, ...]:
    """Returns a node's conditions, or `WAITING` until its agent has seen the pool's present settings."""
    if node and node.silent:
        return node.status.conditions
    if not (node and node.spec.pool == pool.name and node.current):
        return (WAITING,)
    mode = "Auto" if node.spec.automatic else node.spec.mode
    if mode == pool.spec.mode and _settings(node.spec) == _settings(wanted):
        return node.status.conditions
    return (WAITING,)


def _unknown(type_: str, silent: dict[str, Condition]) -> Condition | None:
    condition = summary(type_, False, silent)
    return replace(condition, status="Unknown") if condition else None


def summary(type_: str, holds: bool, nodes: dict[str, Condition]) -> Condition | None:
    """Merges the nodes' conditions into one, or returns None if there are none.

    The message quotes the first node and counts the others, so that it stays short in any fleet.
    """
    if not nodes:
        return None
    name, first = next(iter(nodes.items()))
    more = and_more(len(nodes), "node")
    return condition(type_, holds, first.reason, f"node {name}{more}: {first.message}")
