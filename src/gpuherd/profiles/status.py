"""Builds a profile's status from the states of its nodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

from msgspec.structs import replace

from gpuherd.apis.external.openshift import NodeProgress, ProfileStatus, RolloutFailure, UnmetRequirement
from gpuherd.apis.k8s.meta import Condition, condition, set_transition_times
from gpuherd.profiles.rollout import NodeRollout, ParsedProfile
from gpuherd.util.text import abbreviate, and_more, pluralize

_MESSAGES = 100  # only this many nodes get a message, so that a fleet fits in one object
_UNMET_REQUIREMENTS = 32
_NAMES = 5


def rollout_failure(
    profile: ParsedProfile, rollouts: Sequence[NodeRollout], earlier: ProfileStatus
) -> RolloutFailure | None:
    """Returns the failure that stops the roll-out, if any. It stays until the profile's revision changes."""
    if earlier.stopped and earlier.stopped.revision == profile.revision:
        return earlier.stopped
    for rollout in rollouts:
        if rollout.status and rollout.error == "Failed" and not rollout.held:
            return RolloutFailure(profile.revision, f"node {rollout.node.name}: {rollout.status.message}")
    return None


def profile_status(
    profile: ParsedProfile,
    rollouts: Sequence[NodeRollout],
    drains: Mapping[str, str],
    earlier: ProfileStatus,
    now: datetime,
) -> ProfileStatus:
    """Returns a profile's status. `drains` says what each node that is being drained waits for."""
    nodes = sorted(
        (_progress(rollout, drains) for rollout in rollouts),
        key=lambda node_progress: (node_progress.state == "Current", node_progress.name),
    )
    failure = rollout_failure(profile, rollouts, earlier)
    lacking = defaultdict[str, list[str]](list)
    for rollout in rollouts:
        if rollout.status:
            for what in rollout.status.lacks:
                lacking[what].append(rollout.node.name)
    lacks = (
        UnmetRequirement(what, len(names), tuple(sorted(names)[:_NAMES]))
        for what, names in sorted(lacking.items())
    )
    return ProfileStatus(
        conditions=set_transition_times(_conditions(profile, nodes, failure), earlier.conditions, now),
        nodes=(*nodes[:_MESSAGES], *(replace(node, message="") for node in nodes[_MESSAGES:])),
        lacks=tuple(lacks)[:_UNMET_REQUIREMENTS],
        stopped=failure,
    )


def _progress(rollout: NodeRollout, drains: Mapping[str, str]) -> NodeProgress:
    name, update, status = rollout.node.name, rollout.update, rollout.status
    if len(rollout.profiles) > 1:
        return NodeProgress(name, "Refused", f"several profiles select it: {abbreviate(rollout.profiles)}")
    if update and update.stage == "Drain":
        return NodeProgress(name, "Draining", drains.get(name, ""))
    if update and update.stage == "Apply" and not rollout.agent_reports("Applying"):
        return NodeProgress(name, "Applying")
    if rollout.held and not update:
        return NodeProgress(name, "Held", "it keeps its settings while a profile is paused or invalid")
    if not (status and (rollout.answered or rollout.error)):
        return NodeProgress(name, "Unknown", "waiting for its agent")
    return NodeProgress(name, "Pending" if status.state == "Ready" else status.state, status.message)


def _conditions(
    profile: ParsedProfile, nodes: Sequence[NodeProgress], failure: RolloutFailure | None
) -> list[Condition]:
    """Returns the conditions, which follow OpenShift's.

    A profile is degraded, or progressing, or else available and upgradeable. A paused one is none of these.
    """
    behind = [node for node in nodes if node.state != "Current"]
    refusals = [
        f"node {node_progress.name}: {node_progress.message}"
        for node_progress in behind
        if node_progress.state == "Refused"
    ]
    true: tuple[str, ...] = ("Degraded",)
    if profile.error:
        reason, message = "ComponentCreationFailed", profile.error
    elif failure:
        reason, message = "RolledBack", f"{failure.message}; the roll-out has stopped"
    elif refusals:
        reason, message = (
            "NodeRefused",
            refusals[0] + and_more(len(refusals)),
        )
    elif profile.paused:
        true, reason, message = (), "Paused", "its nodes keep their settings"
    elif behind:
        true, reason = ("Progressing",), "DeploymentStarting"
        message = f"it is applied to {len(nodes) - len(behind)} of {pluralize(len(nodes), 'node')}"
    else:
        true, reason, message = (
            ("Available", "Upgradeable"),
            "Applied",
            f"it has {pluralize(len(nodes), 'node')}",
        )
    return [
        condition(kind, kind in true, reason, message if kind in true or not true else "")
        for kind in ("Available", "Upgradeable", "Progressing", "Degraded")
    ]
