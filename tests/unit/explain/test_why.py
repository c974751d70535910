"""What `why` says. test_allocator.py checks that its verdicts are the scheduler's."""

import re
from functools import partial

import pytest

from gpuherd.explain.explain import summary
from gpuherd.explain.fixes.patches import applied
from gpuherd.scheduler_sim import simulator as solving
from gpuherd.scheduler_sim.reasons import ReasonCode
from gpuherd.util.codec import to_builtins
from tests.support.builders import dra
from tests.support.builders.dra import (
    ask,
    device,
    device_class,
    held,
    node,
    request,
    resource_claim,
    resource_slice,
    user,
)
from tests.support.cluster.generated_cases import Case
from tests.support.helpers import I915, ROOT, asking, card

A = f'device.attributes["{dra.DRIVER}"]'
C = f'device.capacity["{dra.DRIVER}"]'
ECC = {"key": "example.com/ecc", "value": "bad", "effect": "NoSchedule"}
shareable = partial(device, allowMultipleAllocations=True)


def world(*objects, wants=None, constraints=(), **spec):
    flat = [one for given in objects for one in (given if isinstance(given, list) else [given])]
    claim = resource_claim("it", *wants or [], constraints=constraints)
    return [device_class(), *flat, claim, user("it", "it", **spec)]


def counts(answer):
    return [(reason.code, reason.count) for reason in answer.reasons]


def fixes(answer):
    return [fix.message.removesuffix(" in request gpu of ResourceClaim it") for fix in answer.fixes]


def test_the_funnel_groups_equal_reasons_with_their_values_holders_and_origins():
    small = [resource_slice(f"s{n}", *(device(f"d{i}") for i in range(8))) for n in range(56)]
    large = [resource_slice(f"l{n}", *(device(f"d{i}", "80Gi") for i in range(8))) for n in range(8)]
    other = resource_slice("nic", *(device(f"d{i}") for i in range(128)), driver="nic.example.com")
    holders = [held(f"job{n}", f"l{n}", *(f"d{i}" for i in range(8 if n else 5))) for n in range(8)]
    large[0]["spec"]["devices"][5]["taints"] = [ECC]
    rules = [dra.taint_rule(f"ecc{i}", ECC, pool="l0", device=f"d{i}") for i in (6, 7)]
    wanted = request(f'{C}.memory.isGreaterThan(quantity("40Gi"))')

    answer = ask(world(small, large, other, *holders, rules, wants=[wanted]), every_device=True)

    assert answer.verdict.endswith("of the 64 devices that suit request gpu, 61 are in use and 3 are tainted")
    (funnel,) = answer.funnels
    assert [row.count for row in funnel.rows] == [640, 512, 448, 64, 61, 3, 0]
    assert counts(answer) == [("SelectorMismatch", 448), ("InUse", 61), ("Tainted", 3)]
    mismatch, in_use, tainted = (reason.message for reason in answer.reasons)
    assert mismatch.endswith("since memory is 16Gi")
    assert "pods default/job0, default/job1, default/job2 and 5 more" in in_use
    assert "by the ResourceSlice of driver gpu.example.com, DeviceTaintRule ecc6 and 1 more: l0/d5" in tainted
    assert fixes(answer)[:2] == [
        "Wait for pod default/job0 to end",
        'Add the toleration {"key": "example.com/ecc", "value": "bad", "effect": "NoSchedule"} '
        "to request gpu of ResourceClaim it",
    ]
    assert answer.nearest_miss.node == "l0"
    assert len(answer.devices) == 640
    assert [one.message for one in answer.devices if one.device == "l3/d1"] == ["in use by pod default/job3"]


def test_a_pod_that_fits_has_its_nodes_and_no_reasons():
    answer = ask(
        world(resource_slice("a", device("d")), resource_slice("b", device("d")), held("x", "b", "d"))
    )
    assert (answer.schedulable, answer.nodes, answer.reasons, answer.fixes) == (True, ("a",), (), ())


def test_the_largest_amount_that_fits_is_found_on_any_node_and_rounded_down():
    policy = {
        "value": "16Gi",
        "requestPolicy": {"default": "16Gi", "validRange": {"min": "2Gi", "step": "2Gi"}},
    }
    slices = [resource_slice(name, shareable("d", policy)) for name in "abc"]
    holders = [held(f"on-{n}", n, "d", memory=m) for n, m in zip("abc", ("14Gi", "9Gi", "12Gi"), strict=True)]
    answer = ask(world(slices, *holders, wants=[request(memory="7Gi")]))
    assert counts(answer) == [("InsufficientCapacity", 3)]
    assert "where it takes 8Gi after rounding" in answer.verdict
    assert fixes(answer) == ["Wait for pod default/on-b to end", "Ask for 6Gi of memory, not 7Gi,"]


def test_too_big_is_told_from_fragmented():
    slices = [resource_slice(name, *(device(f"d{i}") for i in range(4))) for name in "ab"]
    objects = (slices, held("one", "a", "d0"), held("two", "b", "d0", "d1"))
    too_big, scattered = (ask(world(*objects, wants=[request(count=count)])) for count in (8, 4))
    assert too_big.verdict.endswith("needs 8 devices on one node, and none has more than 4 that suit it")
    assert scattered.verdict.endswith("none has more than 3 available; 5 are scattered over 2 nodes")
    assert fixes(scattered) == ["Wait for pod default/one to end", "Ask for 3 devices, not 4,"]


@pytest.mark.parametrize("owner", ["DaemonSet", "Node"])  # a static pod belongs to its Node
def test_a_pod_that_never_ends_is_not_waited_for(owner):
    claim, lasting = held("lasting", "a", "d")
    lasting["metadata"]["ownerReferences"] = [{"apiVersion": "v1", "kind": owner, "name": "x", "uid": "x"}]
    objects = resource_slice("a", device("d")), claim, lasting
    assert fixes(ask(world(*objects))) == []
    assert fixes(ask(world(*objects, resource_slice("b", device("d")), held("job", "b", "d")))) == [
        "Wait for pod default/job to end"
    ]


def test_no_more_pods_are_waited_for_than_need_be():
    holders = [held(f"p{n}", "a", "d", memory=m) for n, m in enumerate(("1Gi", "8Gi", "1Gi", "6Gi"))]
    answer = ask(world(resource_slice("a", shareable("d")), *holders, wants=[request(memory="8Gi")]))
    assert fixes(answer) == ["Wait for pod default/p1 to end"]


def test_an_absent_attribute_ends_the_attempt_although_another_node_fits():
    slices = resource_slice("a", device("d")), resource_slice("b", device("d", attributes={"index": 0}))
    answer = ask(world(*slices, wants=[request(f'{A}.model == "a100"')]))
    assert (answer.schedulable, counts(answer)) == (False, [("SelectorError", 1)])
    assert (
        'fails on b/d with "no such key: model" (it has index), and the scheduler then tries no'
        in answer.verdict
    )
    assert fixes(answer)[0] == f'Put the guard `"model" in {A} &&` before `{A}.model == "a100"`'


@pytest.mark.parametrize(
    ("wanted", "fix"),
    [
        (request(f'{A}.modle == "a100"'), "Read model, not modle,"),
        (request(f'{A}["Model"] == "a100"'), "Read model, not Model,"),
        (
            request('device.attributes["gpu.example.org"].model == "a100"'),
            "Read model from the domain gpu.example.com, not gpu.example.org,",
        ),
        (request(f"{A}.model == 'A100'"), 'Compare with "a100", not "A100",'),
        (request(f'{C}.memory.compareTo(quantity("20Gi")) >= 0'), 'Compare with "16Gi", not "20Gi",'),
        (request(capacity={"requests": {"mem0ry": "1Gi"}}), "Ask for memory, not mem0ry,"),
        (request(deviceClassName="gpu.exmaple.com"), "Name the class gpu.example.com, not gpu.exmaple.com,"),
    ],
)
def test_what_was_probably_meant(wanted, fix):
    answer = ask(world(resource_slice("a", device("d")), wants=[wanted]))
    assert fixes(answer)[0].startswith(fix)


def test_a_fix_that_would_not_be_enough_is_not_offered():
    only = resource_slice("a", device("d", taints=[ECC]))
    too_small = node("a", allocatable={"pods": "0"})
    assert fixes(ask(world(only, node("a"))))
    assert fixes(ask(world(only, too_small))) == []
    (both,) = fixes(ask(world(only, held("x", "a", "d"))))
    assert re.fullmatch("Add the toleration .*; and wait for pod default/x to end", both)


def test_constraints_and_counters_are_named_when_they_are_what_blocks():
    pair = [device(f"d{n}", attributes={"numa": n}) for n in range(2)]
    match = [{"matchAttribute": f"{dra.DRIVER}/numa"}]
    answer = ask(world(resource_slice("a", *pair), wants=[request(count=2)], constraints=match))
    assert counts(answer) == [("ConstraintUnsatisfied", 1)]
    assert answer.verdict.endswith("numa is 0 on 1 device, 1 on 1 device")

    parts = [
        device(name, consumesCounters=[{"counterSet": "gpu", "counters": {"slices": {"value": size}}}])
        for name, size in (("half", "4"), ("most", "5"))
    ]
    card = resource_slice(
        "a", *parts, sharedCounters=[{"name": "gpu", "counters": {"slices": {"value": "7"}}}]
    )
    assert ask(world(card, wants=[request(count=2)])).cause == ("InsufficientCounters",)
    answer = ask(world(card, held("x", "a", "half")))
    assert "with 3 left where 5 is needed, and the rest is held by pod default/x" in answer.reasons[1].message


def test_the_second_shareable_gpu_is_lost_to_a_defect_of_1_34_only():
    objects = world(
        resource_slice("a", shareable("d0"), shareable("d1")),
        held("x", "a", "d0", memory="16Gi"),
        wants=[request(memory="2Gi")],
    )
    answer = ask(objects)
    assert (answer.schedulable, answer.cause) == (False, ("SchedulerDefect",))
    assert "it fits on node a, but kube-scheduler 1.34" in answer.verdict
    assert "133705" in answer.verdict
    assert ask(objects, version="1.35.0").schedulable


@pytest.mark.parametrize(
    ("slices", "on_1_34", "on_1_35"),
    [
        ([resource_slice("a", device("d"), slices=2)], (), ("IncompletePool",)),
        (
            [resource_slice("a", device("d"), name=name, slices=2) for name in "xy"],
            ("InvalidPool",),
            ("InvalidPool",),
        ),
        (
            [resource_slice("a", device("d")), resource_slice("a", name="new", generation=2)],
            ("StalePool",),
            ("StalePool",),
        ),
        ([resource_slice("a", device("d", taints=[ECC | {"effect": "None"}]))], ("Tainted",), ()),
        ([node("b"), resource_slice("a", device("d"))], ("Unreachable",), ("Unreachable",)),
        ([], ("NoDevices",), ("NoDevices",)),
    ],
)
def test_flawed_pools_by_version(slices, on_1_34, on_1_35):
    assert [ask(world(slices), version=one).cause for one in ("1.34.3", "1.35.0")] == [on_1_34, on_1_35]


def test_the_order_of_pools_makes_it_undecided_until_1_36():
    slices = resource_slice("a", device("d")), resource_slice("b", device("d", attributes={}), nodeName="a")
    objects = world(*slices, wants=[request(f'{A}.model == "a100"')])
    answer = ask(objects)
    assert (answer.schedulable, answer.cause) == (None, ("SelectorError", "OrderDependent"))
    assert ask(objects, version="1.36.0").schedulable
    assert ask(objects, version="1.36.0", DRAConsumableCapacity=False).schedulable is None


def test_a_search_that_is_too_long_is_undecided():
    devices = [device(f"d{n}", attributes={"rail": n % 15, "n": n}) for n in range(120)]
    objects = world(
        resource_slice("a", *devices),
        wants=[request(count=16)],
        constraints=[{"distinctAttribute": f"{dra.DRIVER}/rail"}],
    )
    solver = dra.solver_of(objects, version="1.37.0")
    assert solver.simulate(solver.cluster.pods["default/it"], solving.STEPS // 20).verdict is None


@pytest.mark.parametrize(
    ("machine", "spec", "code", "fix"),
    [
        (node("a"), {"nodeSelector": {"zone": "x"}}, "NodeSelectorMismatch", "Remove zone from"),
        (node("a", taints=[ECC]), {}, "NodeTainted", "Add the toleration"),
        (node("a", unschedulable=True), {}, "NodeUnschedulable", "Uncordon node a"),
        (
            node("a"),
            {"resources": {"limits": {"cpu": 4.5}}},
            "InsufficientCPU",
            "Ask for 4 of cpu, not 4500m",
        ),
        (node("a"), {"resources": {"requests": {"memory": "9Gi"}}}, "InsufficientMemory", "Ask for 8Gi"),
        (
            node("a"),
            {
                "affinity": {
                    "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": dra.on_node("b")}
                }
            },
            "NodeAffinityMismatch",
            "Remove the pod's required",
        ),
    ],
)
def test_the_devices_fit_and_something_else_blocks(machine, spec, code, fix):
    answer = ask(world(machine, resource_slice("a", device("d")), **spec))
    assert "its devices fit on node a, but" in answer.verdict
    assert counts(answer) == [(code, 1)]
    assert fixes(answer)[0].startswith(fix)
    assert any(note.startswith("Not checked: pod affinity") for note in answer.notes)


@pytest.mark.parametrize(
    ("spec", "code", "fix"),
    [
        ({"schedulerName": "gas"}, "WrongScheduler", "Set the pod's schedulerName to default-scheduler"),
        ({"nodeName": "a"}, "WrongScheduler", "Replace the pod's nodeName"),
        ({"schedulingGates": [{"name": "queue"}]}, "SchedulingGated", "Remove the pod's schedulingGates"),
        (
            {"resourceClaims": [{"name": "x", "resourceClaimName": "itt"}]},
            "ClaimMissing",
            "Set the pod's resourceClaimName to it",
        ),
    ],
)
def test_what_stops_a_pod_before_any_node_is_looked_at(spec, code, fix):
    objects = world(node("a"), resource_slice("a", device("d")), **spec)
    objects[-1]["status"] = {"phase": "Pending"}
    answer = ask(objects)
    assert (answer.schedulable, counts(answer)) == (False, [(code, 1)])
    assert fixes(answer)[0].startswith(fix)


def test_a_fix_goes_into_the_template_that_the_claim_came_from():
    *objects, claim, _ = world(resource_slice("a", device("d")), wants=[request(count=2)])
    template = dra.thing("ResourceClaimTemplate", "gpus", spec={"spec": claim["spec"]})
    pod = user("it", {"name": "gpu", "resourceClaimTemplateName": "gpus"})
    pod["status"] = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "it"}]}
    (fix,) = ask([*objects, claim, template, pod]).fixes
    assert to_builtins(fix.changes) == [
        {
            "kind": "ResourceClaimTemplate",
            "name": "gpus",
            "namespace": "default",
            "patch": [{"op": "add", "path": "/spec/spec/devices/requests/0/exactly/count", "value": 1}],
        }
    ]


def test_a_claim_is_judged_alone_or_with_its_pod():
    objects = world(node("a", taints=[ECC]), resource_slice("a", device("d")))
    assert ask(objects, "claim/it").cause == ("NodeTainted",)
    assert (
        ask(objects[:-1], "resourceclaims/it").verdict
        == "ResourceClaim default/it can be allocated on node a"
    )
    assert "is allocated: it has a/d, for pod x" in ask([*objects, *held("x", "a", "d")], "claim/x").verdict


def slots(name, *cards, holding=()):
    """A node of a fractional pool, and for each amount of millicores, a pod on the next card."""
    pods = [
        user(f"{name}{n}", nodeName=name, containers=[asking(millicores=m)]) for n, m in enumerate(holding)
    ]
    records = []
    for pod, gpu in zip(pods, cards, strict=False):
        pod["metadata"]["uid"] = uid = pod["metadata"]["name"]
        records.append(
            {"uid": uid, "namespace": "default", "name": uid, "containers": {"main": [{"gpu": gpu.name}]}}
        )
    status = {"gpus": to_builtins(cards), "devicePlugin": {"slots": "Fractional", "placements": records}}
    report = dra.thing(
        "HerdNode",
        name,
        "gpuherd.io/v1alpha1",
        spec={"mode": "DevicePlugin", "fractional": True, "unsizedContainers": "Share"},
        status=status,
    )
    amounts = {I915: "20", "gpu.intel.com/millicores": "2000", "gpu.intel.com/memory.max": "32Gi"}
    return [node(name, allocatable=amounts), report, *pods]


def test_an_extender_pod_is_told_of_each_card():
    objects = slots("a", card(0), card(1), holding=(600, 700))
    assert ask([*objects, user("it", containers=[asking(millicores=400)])]).nodes == ("a",)
    answer = ask([*objects, user("it", containers=[asking(millicores=500)])])
    assert "short of millicores, with 400 (1) or 300 (1) free where it takes 500" in answer.verdict
    assert fixes(answer) == [
        "Wait for pod default/a0 to end",
        "Ask for 400 of gpu.intel.com/millicores, not 500, in container main",
    ]
    both = user("it", containers=[asking(name, millicores=350) for name in "xy"])
    assert ask([*objects, both]).cause == ("ExtenderRefused",)


def test_any_device_plugins_counts_are_explained():
    def pod(name, count, **spec):
        return user(name, resources={"limits": {"example.com/gpu": count}}, **spec)

    machine = node("a", allocatable={"example.com/gpu": "3"})
    machine["status"]["capacity"] = machine["status"]["capacity"] | {"example.com/gpu": "4"}
    answer = ask([machine, pod("x", 1, nodeName="a"), pod("y", 2, nodeName="a"), pod("it", 2)])
    assert counts(answer) == [("InUse", 3), ("InsufficientResource", 1)]
    assert fixes(answer) == ["Wait for pod default/y to end"]
    assert ask([node("a"), pod("it", 1)]).cause == ("NoDevices",)


def event(reason, message, uid="1"):
    about = {"kind": "Pod", "namespace": "default", "name": "it", "uid": uid}
    return dra.thing("Event", reason + uid, "v1", involvedObject=about, reason=reason, message=message)


@pytest.mark.parametrize(
    ("status", "events", "expected", "words"),
    [
        (
            {"phase": "Pending"},
            [event("FailedPrepareDynamicResources", "boom")],
            (True, "PrepareFailed"),
            "boom",
        ),
        (
            {"phase": "Pending"},
            [event("FailedPrepareDynamicResources", "boom", "0")],
            (True,),
            "with device a/d",
        ),
        ({"phase": "Running"}, [event("FailedPrepareDynamicResources", "boom")], (True,), "with device a/d"),
        (
            {
                "phase": "Failed",
                "reason": "UnexpectedAdmissionError",
                "message": "no healthy devices present",
            },
            [],
            (True, "Rejected"),
            "its kubelet has rejected it",
        ),
        (
            {"phase": "Failed"},
            [event("GpuEviction", "evicted, since d is sick")],
            (False, "Evicted"),
            "by gpuherd: d is sick",
        ),
        (
            None,
            [event("DeviceTaintManagerEviction", "Marking for deletion")],
            (False, "Evicted"),
            "NoExecute",
        ),
    ],
)
def test_after_the_scheduler(status, events, expected, words):
    claim, pod = held("it", "a", "d")
    pod["metadata"]["uid"] = "1"
    answer = ask([claim, *events, *[pod | {"status": status}] * bool(status)])
    assert (answer.schedulable, *answer.cause) == expected
    assert words in answer.verdict


def test_an_events_words_name_no_other_pod():
    solver = dra.solver_of(world(resource_slice("a", device("d")), held("secret", "a", "d")))
    assert summary("It", solver.cluster.pods["default/it"], solver).verdict == (
        "It cannot be placed: the only device that suits request gpu is in use"
    )


@pytest.mark.parametrize("version", ["1.34.3", "1.35.0", "1.36.2", None])
def test_generated_cases_always_get_a_cause_sums_that_add_up_and_fixes_that_hold(version):
    for case in (Case(seed, True) for seed in range(100)):
        objects = [*case.objects, case.pod]
        answer = ask(objects, f"pod/{case.name}", version=version)
        assert bool(answer.cause) == bool(answer.reasons) == (not answer.schedulable), answer
        for funnel in answer.funnels:
            tallies = [row for row in funnel.rows if not row.code]
            if len(tallies) > 1 and tallies[1].count:
                assert (
                    tallies[1].count - sum(row.count for row in funnel.rows if row.code) == tallies[-1].count
                )
        for fix in answer.fixes:
            solver = dra.solver_of(objects, version)
            changed, pod = applied(solver, solver.cluster.pods[f"default/{case.name}"], fix.changes)
            assert solving.Simulator(changed.cluster, solver.scheduler, dra.MEMORY).simulate(pod).verdict


def test_every_code_is_documented():
    documented = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/why.md").read_text())
    assert set(ReasonCode) <= set(documented)


def plugin_pod(name="it", **limits):
    return user(name, resources={"limits": {f"a.io/{key}": amount for key, amount in limits.items()}})


def test_a_manifest_with_a_node_name_does_not_compete_with_itself():
    pod = plugin_pod(gpu=1)
    pod["spec"]["nodeName"] = "a"
    assert ask([node("a", allocatable={"a.io/gpu": "1"}), pod]).nodes == ("a",)


def test_a_large_amount_is_no_count_of_devices():
    machine = node("a", allocatable={"a.io/mib": "16000"})
    answer = ask([machine, plugin_pod(mib=20000)])
    assert (answer.cause, answer.funnels) == (("InsufficientResource",), ())
    assert fixes(answer) == ["Ask for 16000 of a.io/mib, not 20000, in container main"]


def test_what_only_nodes_can_tell_is_undecided_without_them():
    far = resource_slice("far", device("d"), nodeSelector=dra.on_node("a"))
    assert [ask(objects).schedulable for objects in (world(far), [plugin_pod(gpu=1)])] == [None, None]


def test_more_that_was_probably_meant():
    devices = [device(f"d{n}", attributes={"numa": 0, "driver": {"version": "1.2.3"}}) for n in range(2)]
    cluster = node("a", {"model": "NVIDIA-H100"}, {"a.io/gpu": "1"}), resource_slice("a", *devices)
    cases = {
        "Compare with 0, not '0',": world(*cluster, wants=[request(f"{A}.numa == '0'")]),
        "Compare with semver('1.2.3'),": world(*cluster, wants=[request(f"{A}.driver == '1.2.3'")]),
        'Write ["gpu.example.com"].numa,': world(*cluster, wants=[request(f'{A[:-2]}/numa"] == 0')]),
        "Name gpu.example.com/numa,": world(*cluster, constraints=[{"matchAttribute": "x.io/numaNode"}]),
        "Select model=NVIDIA-H100,": world(*cluster, nodeSelector={"model": "H100"}),
        "Ask for a.io/gpu, not a.io/gpus": [*cluster, plugin_pod(gpus=1)],
    }
    assert {fix: fixes(ask(objects))[0][: len(fix)] for fix, objects in cases.items()} == {
        fix: fix for fix in cases
    }


def test_fixes_that_would_do_harm_are_not_offered_or_carry_a_warning():
    free = resource_slice("a", device("d"))
    unwell = node("a", taints=[{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}])
    claim, _ = held("x", "a", "d")
    claim["status"]["reservedFor"][0]["resource"] = "podgroups"
    assert ask(world(free, unwell)).fixes == ask(world(free, claim)).fixes == ()
    doomed = world(resource_slice("a", device("d", taints=[ECC | {"effect": "NoExecute"}])))
    warned = ["even if it tolerates" in ask(doomed, version=one).notes[0] for one in ("1.34.3", "1.35.0")]
    assert warned == [True, False]


def test_a_pod_that_has_run_has_neither_been_rejected_nor_failed_to_start():
    claim, pod = held("it", "a", "d")
    pod["metadata"]["uid"] = "1"
    starting = {"phase": "Pending", "initContainerStatuses": [{"state": {"running": {}}}]}
    for status in (starting, {"phase": "Failed", "reason": "DeadlineExceeded"}):
        assert (
            ask([claim, pod | {"status": status}, event("FailedPrepareDynamicResources", "once")]).cause == ()
        )


def test_one_pod_cannot_take_all_of_the_explainers_memory():
    choices = [{"name": f"a{n}", "deviceClassName": dra.DRIVER} for n in range(8)]
    wants = [{"name": f"r{n}", "firstAvailable": choices} for n in range(32)]
    slices = [resource_slice(f"n{n}", *(device(f"d{i}") for i in range(100))) for n in range(40)]
    solver = dra.solver_of(world(slices, wants=wants))
    assert "too many requests" in summary("It", solver.cluster.pods["default/it"], solver).verdict


def test_on_1_34_a_pod_with_a_claim_needs_its_plugins_resource_from_dra_too():
    mapped = device_class("mapped", "false", extendedResourceName="a.io/gpu")
    cluster = node("a", allocatable={"a.io/gpu": "1"}), mapped, resource_slice("a", device("d"))
    assert ask([*cluster, plugin_pod(gpu=1)]).schedulable
    answer = ask(world(*cluster, resources={"limits": {"a.io/gpu": 1}}))
    assert answer.verdict.endswith("that a device plugin offers, if the pod has a claim")


def test_a_claim_that_is_named_twice_is_never_reserved():
    twice = [{"name": name, "resourceClaimName": "it"} for name in "xy"]
    objects = world(resource_slice("a", device("d0"), device("d1")), resourceClaims=twice)
    assert counts(ask(objects)) == [("ClaimUnusable", 1)]
