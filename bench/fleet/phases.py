"""The phases of a fleet benchmark. Each leaves the fleet settled for the next."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from urllib.parse import parse_qs, urlsplit

from bench.audit import Audit, Request
from bench.figures import LARGE, Figure, Yardstick
from bench.fleet import objects, yardsticks
from bench.fleet.api import PODS, Json, in_parallel, until
from bench.fleet.cluster import FIRST_LABEL, Fleet
from bench.fleet.lease_monitor import LeaseMonitor
from bench.fleet.store import seed
from bench.labs import stored_kilobytes
from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.k8s.resource import SliceSummary
from gpuherd.cli.output import print_error
from gpuherd.kube.client import ListOptions
from gpuherd.kube.informer import Informer
from gpuherd.lab.control_plane import start_controller_manager, wait_for_api_server

AGENTS = 300
_WATCHES = 2  # of each
_MEMORY_BUDGETS = {1000: 150}
_TOGETHER_BUDGETS = {LARGE: 350}
_RULE_BUDGETS = {LARGE: 90}
_RESTART_BUDGETS = {LARGE: 15}

PodBuilder = Callable[[Json, objects.Share], Iterator[Json]]


async def populate(fleet: Fleet, build_pod: PodBuilder) -> None:
    """Builds a busy cluster that the controller has never seen, with its agents waiting."""
    print_error(f"Seeding {len(fleet.names)} nodes and {len(fleet.names) * objects.PODS_PER_NODE} pods")
    await fleet.stop_controller()
    template = await fleet.api.send("POST", f"{PODS}?dryRun=All", objects.workload())
    fleet.lab.process("kube-controller-manager").stop()
    inventories = {name: fleet.machine.inventory(name) for name in fleet.names}
    shares = (
        share for name, inventory in inventories.items() for share in objects.shares_on(name, inventory)
    )
    sliced = fleet.names[AGENTS:] if build_pod is objects.pod_and_claim else ()
    await seed(fleet.lab, fleet.api, map(objects.node, fleet.names), watched=True)
    the_rest = chain(
        (obj for name in sliced for obj in objects.slices(name, inventories[name])),
        (obj for share in shares for obj in build_pod(template, share)),
    )
    await seed(fleet.lab, fleet.api, the_rest, watched=False)
    fleet.fake_agents.with_pods = True
    audit = Audit(fleet.lab)
    await fleet.start_agents(fleet.names[:AGENTS])
    await until("the agents", lambda: _all_watch(fleet, audit))


async def cold_start(fleet: Fleet) -> list[Figure]:
    """Measures from the controller's start until every node has its HerdNode, report and labels."""
    print_error("Cold start")
    patching = await yardsticks.patching(fleet)
    with LeaseMonitor(fleet, leading=False) as monitor:
        began = time.monotonic()
        await fleet.start_controller()
        await monitor.call_extender()
        await fleet.labelled(FIRST_LABEL)
        seconds = time.monotonic() - began
        # In a large fleet the pool's status follows after a pause, and a restart must not find it due.
        await until("the pool's status", lambda: _ready_nodes(fleet) == len(fleet.names), pause=1.0)
        await fleet.idle()
    size = stored_kilobytes(fleet.lab, f"herdnode/{fleet.names[-1]}")
    return [
        *_cost("Cold start", seconds, fleet.controller_cpu, patching),
        Figure(
            "Cold start: the controller's writes for each node", _writes(monitor.audit) / len(fleet.names)
        ),
        *monitor.figures("Cold start"),
        Figure("HerdNode as JSON", size, "KB", at_most=12),
    ]


async def restart(fleet: Fleet) -> list[Figure]:
    """Measures a restart, until the new controller has read everything and reconciled every node."""
    print_error("Restart")
    await fleet.stop_controller()
    listing = await yardsticks.listing(fleet)
    with LeaseMonitor(fleet, leading=False) as monitor:
        began = time.monotonic()
        await fleet.start_controller()
        await monitor.call_extender()
        ready = time.monotonic() - began
        seconds = await fleet.idle() - began
    lists = Counter(_selection(request) for request in monitor.audit.of("controller") if request.lists)
    kinds = Counter(path.rpartition("/")[2] for path, _ in lists.elements())
    twice = ", ".join(sorted(kind for kind, number in kinds.items() if number > 1))
    figures = list(_cost("Restart", seconds, fleet.controller_cpu, listing))
    if fleet.lab.config.extender_port:
        budget = _RESTART_BUDGETS.get(len(fleet.names))
        figures.append(
            Figure("Restart: until the extender answers", ready, "s", at_most=budget, yardstick=listing)
        )
    return [
        *figures,
        Figure("Restart: writes", _writes(monitor.audit), at_most=0),
        Figure("Restart: most lists of one kind", max(kinds.values()), at_most=1, note=twice),
        Figure("Restart: most lists with one selector", max(lists.values())),
        Figure("Restart: lists", lists.total(), note=f"of {len(kinds)} kinds"),
        *monitor.figures("Restart"),
    ]


async def change_rule(fleet: Fleet) -> list[Figure]:
    """Measures a new rule that needs a new feature, so that every agent has to report again."""
    print_error("Rule change")
    await fleet.stop_controller()
    patching = await yardsticks.patching(fleet)
    await fleet.start_controller()
    await fleet.idle()
    await fleet.explainer_ready()
    with LeaseMonitor(fleet) as monitor:
        await monitor.call_extender()
        began, cpu = time.monotonic(), fleet.controller_cpu
        fleet.lab.apply(objects.rule("kernel", "kernel.version", "minor"))
        await fleet.labelled("example.com/kernel")
        seconds = time.monotonic() - began
        await fleet.idle()
    budget = _RULE_BUDGETS.get(len(fleet.names))
    return [
        *_cost("Rule change", seconds, fleet.controller_cpu - cpu, patching, budget),
        Figure(
            "Rule change: the controller's writes for each node", _writes(monitor.audit) / len(fleet.names)
        ),
        *monitor.figures("Rule change"),
    ]


async def reconnect(fleet: Fleet) -> list[Figure]:
    """Measures a restart of the API server. The Lease cannot be renewed while that is down."""
    print_error("Reconnecting")
    server = fleet.lab.process("kube-apiserver")
    server.stop()
    with LeaseMonitor(fleet, leading=False) as monitor:
        killed, cpu = time.monotonic(), fleet.controller_cpu
        await monitor.call_extender()
        server.start_again()
        await asyncio.to_thread(wait_for_api_server, fleet.lab)
        back = time.monotonic()
        await until("the agents", lambda: _all_watch(fleet, monitor.audit))
        seconds = time.monotonic() - back
        await until(
            "the controller", lambda: _watched(monitor.audit) >= {"nodes", "herdnodes", "pods", "leases"}
        )
        await fleet.idle()
    requests, agents = monitor.audit.of("agent"), len(fleet.fake_agents.with_agents)
    busiest = max(Counter(int(request.received.timestamp()) for request in requests).values())
    outage = f"after the API server was ready again, which took {back - killed:.0f} s"
    return [
        Figure("Reconnecting: until every agent watches again", seconds, "s", note=outage),
        Figure("Reconnecting: requests of each agent", len(requests) / agents, note=f"{agents} agents"),
        Figure("Reconnecting: their requests in the busiest second", busiest),
        Figure("Reconnecting: writes", _writes(monitor.audit) + _writes(monitor.audit, "agent"), at_most=0),
        Figure("Reconnecting: controller CPU", fleet.controller_cpu - cpu, "s", grows=True),
        *monitor.figures("Reconnecting"),
    ]


async def rest(fleet: Fleet, seconds: float, since_start: Audit) -> list[Figure]:
    """Measures an idle fleet. Watches outlast the phase, so their timeouts give their renewals."""
    await fleet.explainer_ready()
    print_error(f"Resting for {seconds:g} s")
    audit, cpu, agents = Audit(fleet.lab), fleet.controller_cpu, len(fleet.fake_agents.with_agents)
    await asyncio.sleep(seconds)
    watches = (parse_qs(urlsplit(request.uri).query) for request in since_start.of("agent") if request.open)
    renewals = sum(3600 / int(query["timeoutSeconds"][0]) for query in watches)
    seen = len(audit.of("agent"))
    note = f"derived: {seen} seen from {agents} agents in {seconds:g} s, plus their open watches' renewals"
    others = sum(request.resource != "leases" for request in audit.of("controller"))
    return [
        Figure(
            "At rest: requests per node-hour",
            (seen * 3600 / seconds + renewals) / agents,
            at_most=2.4,
            note=note,
        ),
        Figure("At rest: the controller's requests, its Lease aside", others),
        Figure("At rest: controller CPU", 100 * (fleet.controller_cpu - cpu) / seconds, "% of a core"),
    ]


async def delete_nodes(fleet: Fleet) -> list[Figure]:
    """Measures deleting every tenth node, until the garbage collector has removed what they own."""
    print_error("Deleting nodes")
    deleted, api = set(fleet.names[::10]), fleet.api
    slices = Informer(fleet.client, ListOptions(SliceSummary), lambda _: None)
    watching = asyncio.create_task(slices.run())
    await asyncio.gather(_start_collector(fleet), slices.synced.wait())

    def remain() -> bool:
        owners = {
            slice_summary.spec.node_name for slice_summary in slices.items.values()
        } | fleet.fake_agents.herd_nodes.items.keys()
        return not deleted.isdisjoint(owners)

    with LeaseMonitor(fleet) as monitor:
        await monitor.call_extender()
        began = time.monotonic()
        await in_parallel(api.send("DELETE", f"/api/v1/nodes/{name}") for name in deleted)
        await until("the nodes' objects to go", lambda: not remain())
        seconds = time.monotonic() - began
        await fleet.idle()
    watching.cancel()
    left = [herd_node.name async for herd_node in fleet.client.each(ListOptions(HerdNode))]
    left += (slice_summary.spec.node_name for slice_summary in slices.items.values())
    counted = fleet.lab.get("gpupool/default")["status"]["nodes"]
    if counted != len(fleet.names) - len(deleted):
        raise SystemExit(f"The pool counts {counted} nodes.")
    return [
        Figure("Deleting a tenth", seconds, "s", grows=True, note=f"{len(deleted)} nodes"),
        Figure("Deleting a tenth: orphans", sum(name in deleted for name in left), at_most=0),
        *monitor.figures("Deleting a tenth"),
    ]


def memory(fleet: Fleet) -> Figure:
    budget = _MEMORY_BUDGETS.get(len(fleet.names))
    return Figure("Controller memory, peak", fleet.controller_peak, "MB", at_most=budget, grows=True)


def memory_together(fleet: Fleet) -> Figure:
    fleet.note_memory()
    return Figure(
        "Memory of all the controller's processes, peak",
        fleet.peak_together,
        "MB",
        at_most=_TOGETHER_BUDGETS.get(len(fleet.names)),
        note="the sum of their peaks, with a mapped file counted once",
        grows=True,
    )


async def _start_collector(fleet: Fleet) -> None:
    """Starts the garbage collector, and waits until it has read the cluster and deleted an orphan."""
    start_controller_manager(fleet.lab, "garbage-collector-controller")
    nobody = {"apiVersion": "v1", "kind": "Node", "name": "nobody", "uid": "none"}
    path = "/api/v1/namespaces/default/secrets"
    await fleet.api.send("POST", path, {"metadata": {"name": "orphan", "ownerReferences": [nobody]}})
    while (await fleet.api.send("GET", path))["items"]:  # noqa: ASYNC110
        await asyncio.sleep(0.5)


def _cost(
    phase: str, seconds: float, cpu: float, yardstick: Yardstick, budget: float | None = None
) -> list[Figure]:
    return [
        Figure(phase, seconds, "s", at_most=budget, grows=True, yardstick=yardstick),
        Figure(f"{phase}: controller CPU", cpu, "s", grows=True),
    ]


def _ready_nodes(fleet: Fleet) -> int:
    return int(fleet.lab.get("gpupool/default")["status"]["readyNodes"])


def _writes(audit: Audit, program: str = "controller") -> int:
    return sum(request.writes for request in audit.of(program))


def _all_watch(fleet: Fleet, audit: Audit) -> bool:
    fleet.lab.process("agents").check()
    return sum(request.open for request in audit.of("agent")) == _WATCHES * len(fleet.fake_agents.with_agents)


def _watched(audit: Audit) -> set[str]:
    """Returns the resources that the controller has watched for a second. A refused watch is briefer."""
    settled = time.time() - 1
    return {
        request.resource
        for request in audit.of("controller")
        if request.open and not request.from_explainer and request.answered.timestamp() < settled
    }


def _selection(request: Request) -> tuple[str, str]:
    uri = urlsplit(request.uri)
    query = parse_qs(uri.query)
    return uri.path, str([query.get("fieldSelector"), query.get("labelSelector")])
