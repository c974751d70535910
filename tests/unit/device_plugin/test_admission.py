"""A fractional node's verdicts, when pods and GPUs change around them."""

import json
from itertools import chain, repeat
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from gpuherd.apis.gpuherd.herd_node import HerdNodeSpec
from gpuherd.apis.gpuherd.placement import AdmittedPod
from gpuherd.apis.k8s.taints import Taint
from gpuherd.device_plugin.agent.fractional import FractionalAllocator
from gpuherd.device_plugin.agent.unstarted_pods import admit_unstarted_pods
from gpuherd.kubelet.cdi import CdiFiles
from gpuherd.kubelet.device_checkpoint import SHARE_KIND, PodDeviceEntry
from gpuherd.node_state.checkpoint import ActivePluginConfig, CheckpointStore
from gpuherd.placement.annotations import PLACEMENT
from gpuherd.util.errors import HerdError
from tests.support.helpers import I915, asking, card, pod

SETTINGS = HerdNodeSpec(mode="DevicePlugin", fractional=True, max_shares=10)
SICK = card(0, health="Faulty", taints=(Taint("gpuherd.io/fault", "NoSchedule"),))
POD = pod(asking())
ENTRIES = [PodDeviceEntry(POD.metadata.uid, "main", I915, ("slot",), (), frozenset(), ())]


def start_agent(folder, *listings):
    """The kubelet gives each of the listings in turn, and then keeps to the last."""
    answers = [{one.metadata.uid: one for one in pods} for pods in listings or [[POD]]]
    state, files = CheckpointStore(folder), CdiFiles(folder / "cdi", folder / "links")
    pods = SimpleNamespace(listing=AsyncMock(side_effect=chain(answers, repeat(answers[-1]))))
    limits = SimpleNamespace(choose=lambda _: {})
    return state, FractionalAllocator(
        state, SimpleNamespace(usable={}), limits, files, pods, folder, lambda: None
    )


@pytest.mark.parametrize("restart", [False, True])
async def test_a_refused_pod_does_not_start_when_its_gpu_recovers(tmp_path, restart):
    """The controller evicts a pod that its node has refused, and may hear of that late."""
    state, fractions = start_agent(tmp_path)
    state.update(serving=ActivePluginConfig(SETTINGS, (SICK,)))
    with pytest.raises(HerdError, match="fits on none"):
        await fractions.pre_start(ENTRIES, ENTRIES)
    reported = fractions.placements
    assert reported[0].refusal

    state.update(serving=ActivePluginConfig(SETTINGS, (card(0),)))
    if restart:
        _, fractions = start_agent(tmp_path)
    with pytest.raises(HerdError, match="fits on none"):
        await fractions.pre_start(ENTRIES, ENTRIES)
    assert fractions.placements == reported

    (tmp_path / "pods").mkdir()
    fractions.clean_up(active=())
    assert not fractions.placements


async def test_a_pod_that_waited_yields_to_one_that_was_placed_meanwhile(tmp_path):
    placement = json.dumps({"version": 1, "containers": {"main": [{"gpu": "gpu1"}]}})
    newcomer = pod(asking(), name="newcomer", notes={PLACEMENT: placement})
    state, fractions = start_agent(tmp_path, [POD], [POD, newcomer])
    serving = ActivePluginConfig(replace(SETTINGS, max_shares=1), (SICK, card(1)))
    state.update(serving=serving, pods={"uid-leaving": AdmittedPod("team", "leaving", {}, {})})
    with pytest.raises(HerdError, match="fits on none"):
        await fractions.pre_start(ENTRIES, ENTRIES)


async def test_a_pod_that_is_going_is_given_no_other_gpu(tmp_path):
    going = replace(POD, metadata=replace(POD.metadata, deletion_timestamp="2030-01-01T00:00:00Z"))
    state, fractions = start_agent(tmp_path, [going])
    state.update(serving=ActivePluginConfig(SETTINGS, (SICK, card(1))))
    with pytest.raises(HerdError, match="being deleted"):
        await fractions.pre_start(ENTRIES, ENTRIES)
    assert not fractions.placements


async def test_an_unstarted_pod_is_admitted_at_a_later_scan_if_its_first_lookup_fails(tmp_path):
    state, fractions = start_agent(tmp_path, [pod(asking(), name="other")], [POD])
    state.update(serving=ActivePluginConfig(SETTINGS, (card(0),)))
    entry = ENTRIES[0]._replace(cdi_ids=(f"{SHARE_KIND}=name",))
    assignments = SimpleNamespace(entries=[entry], has_pod_dir=lambda _: True)

    await admit_unstarted_pods({I915}, assignments, fractions)
    assert not fractions.placements
    await admit_unstarted_pods({"gpu.intel.com/xe"}, assignments, fractions)
    assert not fractions.placements  # the kubelet still calls gpuherd for this pod
    await admit_unstarted_pods({I915}, assignments, fractions)
    assert state.current.pods[POD.metadata.uid].cdi_names == {"name": "main"}
