"""Fractional pools, with a real scheduler and kubelets. Numbered examples are from Intel and GAS."""

import json
from dataclasses import replace

import pytest

from gpuherd.lab.gpu_models import a100, flex_170, iris_xe, mi210
from gpuherd.lab.process import wait_until
from gpuherd.util.errors import HerdError
from tests.cluster.conftest import module_lab
from tests.support.cluster.installs import send
from tests.support.cluster.queries import Audit, findings, listed_gpus, set_pool
from tests.support.cluster.slots import (
    FRACTIONAL,
    PLACEMENT,
    allocatable,
    devices,
    links,
    registering,
    restart_kubelet,
)
from tests.support.cluster.tenant import nodes_of
from tests.support.helpers import I915, asking, example

PAIR = [replace(flex_170(f"0000:0{bus}:00.0"), memory=8 * 10**9) for bus in (3, 4)]
TILED = [
    replace(flex_170(f"0000:1{bus}:00.0"), tiles=3, memory=48 * 10**9, numa_node=bus // 2) for bus in range(5)
]
NODES = {
    "pair": PAIR,
    "tiled": TILED,
    "mixed": [iris_xe(), flex_170("0000:03:00.0"), a100("0000:07:00.0"), mi210("0000:63:00.0")],
}
POLICY = "telemetry.aware.scheduling.mine/"

_lab = module_lab(nodes=NODES, pool=FRACTIONAL, max_shares=10, extender=True)


@pytest.fixture
def label(lab):
    keys = []

    def label(node, key, value):
        keys.append((node, key))
        lab.kubectl("label", "--overwrite", "node", node, f"{key}={value}")
        wait_until(
            "the controller to see it", lambda: key in lab.get(f"herdnode/{node}")["spec"].get("steering", {})
        )

    yield label
    for node, key in keys:
        lab.kubectl("label", "node", node, f"{key}-")
        wait_until("it to go", lambda: key not in lab.get(f"herdnode/{node}")["spec"].get("steering", {}))  # noqa: B023


def test_the_node_has_its_labels_and_amounts_and_gets_them_back(lab):
    wait_until(  # the features come later than the GPUs
        "all labels",
        lambda: all("gpuherd.io/gpu.count" in one["metadata"]["labels"] for one in lab.get("nodes")["items"]),
    )
    labels = lab.get("node/tiled")["metadata"]["labels"]
    assert (labels["gpu.intel.com/gpu-numbers"], labels["gpu.intel.com/numa-gpu-map"]) == (
        "0.1.2.3.4",
        "0-0.1_1-2.3_2-4",
    )
    expected = {
        I915: 50,
        "gpu.intel.com/millicores": 5000,
        "gpu.intel.com/tiles": 15,
        "gpuherd.io/memory": 240 * 10**9,
    }
    assert allocatable(lab, "tiled").items() >= expected.items()
    audit = Audit(lab, "gpuherd-controller")
    lab.kubectl("label", "node", "tiled", "gpu.intel.com/tiles-")
    wait_until("the label", lambda: lab.get("node/tiled")["metadata"]["labels"] == labels)
    assert wait_until("its record", lambda: [write for write in audit.writes() if write[1] != "leases"]) == [
        ("patch", "nodes")
    ]
    assert not findings(lab)


def test_example_10_and_the_third_starts_when_one_has_really_ended(lab, team):
    for name in "ab":
        made = team.make(name, asking(memory="5G"), on="pair", terminationGracePeriodSeconds=600)
        made["spec"]["containers"][0]["command"][-1] = made["spec"]["containers"][0]["command"][-1].replace(
            "trap 'exit 0' TERM",
            "trap 'until [ -e $out.go ]; do sleep 0.1; done; touch $out.end; exit 0' TERM",
        )
        team.add(made)
        team.seen(name)
    try:
        team.add(team.make("c", asking(memory="5G"), on="pair"))
        team.wait_refusal("c", "no GPU has 5G of memory free")
        assert [
            gpu["allocatedMemoryBytes"] for (node, _), gpu in listed_gpus(lab).items() if node == "pair"
        ] == [5 * 10**9] * 2
        placed = team.placement("a")
        team.kubectl("delete", "pod", "a", "--wait=false")
        team.add(team.make("d", asking(memory="4G"), on="pair"))
        team.wait_refusal("d", "no GPU has 4G of memory free")
        team.kubectl("delete", "pod", "d")
    finally:
        for name in "ab":
            team.report(name).with_name(f"{name}.main.go").touch()
    team.seen("c")
    assert team.placement("c") == placed
    team.check({"memory": 8 * 10**9})


def test_example_11(team):
    seen = team.start("two", asking(gpus=2, millicores=2000), on="pair")
    assert len(links(seen)) == 4
    assert team.get("pod", "two")["metadata"]["annotations"]["gas-container-cards"] == "card0,card1"
    team.check({"millicores": 1000})
    with pytest.raises(AssertionError):  # the check itself can fail
        team.check({"millicores": 999})


def test_example_12_and_descheduling(lab, team, label):
    label("tiled", "gpu.intel.com/pci-groups", "0.1_2.3.4")
    team.start("late", on="tiled", notes={"gas-allow": "card4"})
    label("tiled", f"{POLICY}gas-disable-card3", "PCI_GROUP")
    team.start("two", asking(gpus=2), on="tiled")
    assert team.placement("two") == {"main": [card.address for card in TILED[:2]]}
    team.add(team.make("three", asking(gpus=3), on="tiled"))
    team.wait_refusal("three", "disabled by a gas-disable label")

    def marked():
        return team.kubectl("get", "pods", "-l=gpu.aware.scheduling/deschedule-pod=gpu", "-oname").split()

    label("tiled", f"{POLICY}gas-deschedule-pods-card2", "PCI_GROUP")
    assert wait_until("a pod to be labelled", marked) == ["pod/late"]
    lab.kubectl(
        "label", "node", "tiled", f"{POLICY}gas-deschedule-pods-card2-", f"{POLICY}gas-disable-card3-"
    )
    wait_until("its label to go", lambda: not marked())
    team.seen("three")
    team.check()


def test_examples_7_to_9(lab, team):
    def mask(name, container, node, cards, tiles):
        notes = {"gas-container-cards": cards, "gas-container-tiles": tiles}
        return team.start(name, container, notes=notes, nodeName=node).get("ZE_AFFINITY_MASK")

    composite = {"env": [{"name": "ZE_FLAT_DEVICE_HIERARCHY", "value": "COMPOSITE"}]}
    assert (
        mask("seven", asking(gpus=2, tiles=3), "tiled", "card1,card2", "card1:gt1+gt2,card2:gt0") == "1,2,3"
    )
    assert devices(team.seen("seven")) == nodes_of(lab.node("tiled"), TILED[1].address, TILED[2].address)
    assert mask("eight", asking(tiles=1) | composite, "tiled", "card3", "card3:gt1") == "0.1"
    assert mask("nine", asking(tiles=1), "pair", "card1", "card1:gt0") is None
    assert mask("malformed", asking(), "tiled", "card1", "card1:gtX") is None


def test_tiles_links_and_numa(team, label):
    label("tiled", "gpu.intel.com/xe-links", "1.0-2.1_2.2-3.1")
    notes = {"gas-allocate-xelink": "true", "gas-allocate-single-numa": "true"}
    assert team.start("linked", asking(gpus=2, tiles=2), on="tiled", notes=notes)["ZE_AFFINITY_MASK"] == "2,4"
    assert (
        team.get("pod", "linked")["metadata"]["annotations"]["gas-container-tiles"] == "card2:gt2,card3:gt1"
    )
    team.check()


def test_each_container_of_a_pod_gets_its_own_gpus(lab, team):
    init = [
        asking("setup", gpus=2, millicores=2000),
        asking("side", sidecar=True, millicores=700),
        asking("late", millicores=900),
    ]
    containers = [
        asking("a", millicores=800),
        asking("none", gpus=0),
        asking("b", millicores=800, tiles=1),
        asking("c", gpus=2),
    ]
    team.start("many", *containers, init=init, on="tiled")
    seen = {container["name"]: team.seen("many", container["name"]) for container in (*init, *containers)}
    assert len({tuple(devices(seen[name])) for name in ("side", "a", "b")}) == 3
    assert (seen["none"], seen["b"]["ZE_AFFINITY_MASK"], "ZE_AFFINITY_MASK" in seen["a"]) == ({}, "0", False)
    team.check({"millicores": 1000})


def test_all_vendors_and_a_choice_of_product(lab, team):
    amounts = {"gpuherd.io/memory": "8Gi", "gpuherd.io/millicores": 500}
    vendors = [asking(name, resource=f"{name}.com/gpu", **amounts) for name in ("nvidia", "amd")]
    team.start("both", *vendors)
    assert "library" in team.seen("both", "nvidia").values()
    team.start("flex", on="mixed", notes={"gpuherd.io/product": "Flex 170"})
    team.start("iris", notes={"gpuherd.io/pci-id": "8086:9a49"})
    assert [team.placement(pod)["main"] for pod in ("flex", "iris")] == [["0000:03:00.0"], ["0000:00:02.0"]]
    team.check()


def test_the_example_file_gets_its_a100(lab, team):
    team.kubectl("apply", "-f", example("fractional-pod.yaml"))
    team.wait_running("fractional")
    assert team.sees("fractional") == nodes_of(lab.node("mixed"), "0000:07:00.0")


@pytest.mark.long
def test_shares_pack_unless_the_pool_spreads_them(lab, team):
    def cards(prefix):
        for number in range(3):
            team.start(f"{prefix}{number}", asking(millicores=100), on="tiled")
        return {team.placement(f"{prefix}{number}")["main"][0] for number in range(3)}

    assert len(cards("packed")) == 1
    set_pool(lab, allocationPolicy="balanced")
    try:
        assert len(cards("spread")) == 3
    finally:
        set_pool(lab, allocationPolicy="none")


def test_a_pod_that_bypasses_the_extender_is_fitted_and_counted_or_evicted(team):
    team.start("first", asking(millicores=600), on="pair")
    team.start("direct", asking(millicores=600), nodeName="pair")
    assert "gpu-0000-04-00-0" in team.wait_event("direct", "FittedOnNode")
    team.check({"millicores": 1000})
    team.add(team.make("waits", asking(millicores=500), on="pair"))
    team.wait_refusal("waits", "no GPU has 500 millicores free")
    answer = team.why("waits")
    assert "short of millicores, with 400 free where it takes 500" in answer["reasons"][0]["message"]
    assert answer["fixes"][0]["changes"][0]["name"] in ("first", "direct")
    assert "InsufficientCapacity" in team.wait_event("waits", "WaitingForGpu")
    team.add(team.make("doomed", asking(millicores=500), nodeName="pair"))
    assert "no GPU has 500 millicores free" in team.wait_event("doomed", "NoGpuFits")
    wait_until("it to be evicted", lambda: "doomed" not in team.names())
    assert not team.report("doomed")
    assert [one["code"] for one in team.why("doomed")["reasons"]] == ["Evicted", "WrongScheduler"]


def test_a_tenant_cannot_write_a_placement_by_any_route(lab, team):
    team.kubectl("create", "serviceaccount", "gpuherd-controller")  # a name proves nothing
    team.kubectl("create", "role", "all", "--verb=*", "--resource=pods,pods/status,pods/binding,bindings")
    team.kubectl(
        "create", "rolebinding", "all", "--role=all", f"--serviceaccount={team.namespace}:gpuherd-controller"
    )
    token = team.kubectl("create", "token", "gpuherd-controller").strip()
    team.start("running", on="pair")
    team.add(team.make("waiting", schedulerName="nobody"))
    base = f"/api/v1/namespaces/{team.namespace}"

    def attempts(notes):
        binding = {"metadata": {"name": "waiting", "annotations": notes}, "target": {"name": "pair"}}
        yield "POST", "pods", team.make("new", notes=notes)
        yield "POST", "pods/waiting/binding", binding
        yield "POST", "bindings", binding
        for path in ("pods/running", "pods/running/status"):
            yield "PATCH", path, {"metadata": {"annotations": notes}}

    removal = "PATCH", "pods/running", {"metadata": {"annotations": {PLACEMENT: None}}}
    for method, path, body in attempts({"gas-allow": "card1"}):
        send(lab, token, method, f"{base}/{path}", body)
    for method, path, body in (
        *attempts({PLACEMENT: "{}"}),
        *attempts({"gas-container-cards": "card7"}),
        removal,
    ):
        with pytest.raises(HerdError, match="only a scheduler may"):
            send(lab, token, method, f"{base}/{path}", body)


def test_annotations_that_get_past_the_policy_gain_nothing(lab, team):
    def naming(*cards):
        seats = [{"gpu": f"gpu-0000-0{3 + card}-00-0"} for card in cards]
        return json.dumps({"version": 1, "containers": {"main": seats}})

    before = team.start("honest", asking(millicores=900), on="pair")
    wait_until(
        "the agent's record", lambda: lab.get("herdnode/pair")["status"]["devicePlugin"].get("placements")
    )
    team.kubectl("annotate", "--overwrite", "pod", "honest", f"{PLACEMENT}={naming(1)}")
    team.wait_event("honest", "FittedOnNode")
    for name, cards in (("greedy", (0, 1)), ("pushy", (0,))):
        seen = team.start(name, asking(millicores=400), nodeName="pair", notes={PLACEMENT: naming(*cards)})
        assert devices(seen) == nodes_of(lab.node("pair"), PAIR[1].address)
        team.wait_event(name, "FittedOnNode")
    assert team.restart("honest") == before
    team.check({"millicores": 1000})


@pytest.fixture
def urgent(lab):
    lab.apply(
        {
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": {"name": "urgent"},
            "value": 100,
        }
    )
    return {"priorityClassName": "urgent", "on": "pair"}


def test_a_pod_preempts_where_the_totals_suffice_but_no_gpu_does(team, urgent):
    for name, card in (("guarded", "card0"), ("a", "card1"), ("b", "card1")):
        made = team.make(name, asking(millicores=300), on="pair", notes={"gas-allow": card})
        made["metadata"]["labels"] = {"app": name}
        team.add(made)
    team.wait_running("guarded", "a", "b")
    team.kubectl("create", "poddisruptionbudget", "guard", "--selector=app=guarded", "--min-available=1")
    wait_until("the budget", lambda: team.get("poddisruptionbudget/guard")["status"].get("currentHealthy"))
    team.add(team.make("polite", asking(millicores=1000), on="pair"))
    team.wait_refusal("polite", "no GPU has 1000 millicores free")
    team.start("urgent", asking(millicores=1000), **urgent)
    assert team.names() == {"guarded", "polite", "urgent"}
    assert "higher priority" in team.wait_event("a", "Preempted")
    assert not team.report("polite")


@pytest.mark.long
def test_the_schedulers_own_preemption_frees_a_whole_gpu_or_nothing(team, urgent):
    for number in range(4):
        team.start(
            f"low{number}", asking(millicores=450), on="pair", notes={"gas-allow": f"card{number % 2}"}
        )
    team.add(team.make("hopeless", asking(millicores=1000), notes={"gpuherd.io/product": "H100"}, **urgent))
    team.wait_refusal("hopeless", "Insufficient")
    team.start("urgent", asking(millicores=1000), **urgent)
    assert team.names() - {"hopeless", "urgent"} in ({"low0", "low2"}, {"low1", "low3"})


def test_a_running_pod_outlives_restarts_of_the_agent_and_the_kubelet(lab, team):
    node = lab.node("pair")
    before = team.start("pod", asking(millicores=900), init=[asking("setup", gpus=2)], on="pair")
    team.wait_running("pod")
    running = team.containers("pod")
    node.agent.stop()
    with registering(node):
        node.agent.start_again()
    restart_kubelet(node)
    wait_until(
        "the kubelet",
        lambda: lab.succeeds(lab.kubectl_command("logs", "-n", team.namespace, "pod", "-c=main")),
    )
    assert team.containers("pod") == running
    assert team.restart("pod") == before
    team.start("next", asking(millicores=900), on="pair")
    team.check({"millicores": 1000})


@pytest.mark.long
def test_files_are_restored_and_go_with_their_pod(lab, team, label):
    node = lab.node("pair")
    team.start("other", asking(millicores=900), on="pair")
    before = team.start("pod", asking(millicores=900), on="pair")
    home = node.root / "var/lib/kubelet/plugins/gpu.gpuherd.io"

    def files():
        return [*node.root.glob("run/cdi/gpu.gpuherd.io-*"), *home.glob("by-path/*")]

    written = {path: path.stat().st_ctime_ns for path in files()}
    node.agent.stop()
    with registering(node):
        node.agent.start_again()
    assert team.restart("other")
    assert {path: path.stat().st_ctime_ns for path in files()} == written

    label("pair", f"{POLICY}gas-disable-card1", "true")  # which must not move a pod that is already there
    node.agent.stop()
    (home / "state.json").unlink()
    with registering(node):
        node.agent.start_again()
    assert team.restart("pod") == before
    (spec,) = node.root.glob(f"run/cdi/*{team.get('pod', 'pod')['metadata']['uid']}.json")
    spec.unlink()
    wait_until("its CDI file", spec.exists)
    team.leave()
    wait_until("the files to go", lambda: not files())
    wait_until(
        "the record to go", lambda: "placements" not in lab.get("herdnode/pair")["status"]["devicePlugin"]
    )


def test_a_checkpoint_that_cannot_be_read_starts_nothing_and_cleans_up_nothing(lab, team):
    node = lab.node("pair")
    team.start("pod", on="pair")
    team.start("leaving", on="pair")
    specs = sorted(node.root.glob("run/cdi/gpu.gpuherd.io-*"))
    checkpoint = node.root / "var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    content = checkpoint.read_bytes()
    checkpoint.write_text('{"Version": 2}')
    try:
        team.kubectl("delete", "pod", "leaving")
        team.report("pod").unlink()
        lab.succeeds(lab.kubectl_command("exec", "-n", team.namespace, "pod", "--", "kill", "1"))
        assert "format unknown" in team.wait_event("pod", "Failed")
        wait_until(
            "a clean-up that is put off", lambda: "cannot clean up after pods" in node.agent.log.read_text()
        )
        assert sorted(node.root.glob("run/cdi/gpu.gpuherd.io-*")) == specs
    finally:
        checkpoint.write_bytes(content)


def test_a_pod_that_names_no_memory_takes_a_whole_gpu_and_a_running_one_keeps_its_share(lab, team, request):
    team.start("earlier", on="pair")
    request.addfinalizer(lambda: set_pool(lab, **FRACTIONAL))
    set_pool(lab, unsizedContainers=None)
    wait_until("the default", lambda: lab.get("herdnode/pair")["spec"].get("unsizedContainers") != "Share")
    team.start("whole", on="pair")
    team.add(team.make("waiting", on="pair"))
    team.wait_refusal("waiting", "no GPU is idle")
    assert "Ask for 8G of gpuherd.io/memory" in json.dumps(team.why("waiting"))
    team.start("sized", asking(memory="8G"), on="pair")
    assert team.placement("earlier") == team.placement("sized") != team.placement("whole")
    (whole,) = (gpu for gpu in listed_gpus(lab).values() if gpu["pods"] == [f"{team.namespace}/whole"])
    assert (whole["allocatedShares"], whole["allocatedMemoryBytes"]) == (10, 8 * 10**9)

    team.add(team.make("bypassing", asking(memory="1G"), nodeName="pair"))
    assert "fits on none" in team.wait_event("bypassing", "NoGpuFits")
    team.kubectl("delete", "pod", "whole")
    assert team.seen("waiting")
    team.check()


def test_an_amount_with_no_unit_or_no_gpu_is_refused(team):
    team.add(team.make("bytes", asking(**{"gpuherd.io/memory": 8000})))
    team.wait_refusal("bytes", "give a unit, as in 8000Mi")
    assert team.why("bytes")["cause"] == ["InvalidRequest"]
    alone = asking("alone", gpus=0, **{"gpuherd.io/memory": "1Gi"})
    for made in (team.make("pod", alone), team.make("pod", asking(), init=[alone], nodeName="pair")):
        with pytest.raises(HerdError, match=r"container alone asks for .* but for no GPU"):
            team.add(made)
    team.add(team.make("nothing", asking(gpus=0, **{"gpuherd.io/memory": 0}), {"name": "bare"}))


def test_a_node_is_kept_from_the_autoscaler_until_its_last_pod_has_ended(lab, team):
    def kept():
        return any("scale-down-disabled" in key for key in lab.get("node/pair")["metadata"]["annotations"])

    wait_until("an idle node", lambda: not kept())
    team.start("job", on="pair", restartPolicy="Never")
    wait_until("the annotation", kept)
    lab.succeeds(lab.kubectl_command("exec", "-n", team.namespace, "job", "--", "kill", "1"))
    wait_until("it to go", lambda: not kept())
    assert team.get("pod", "job")["status"]["phase"] == "Succeeded"
