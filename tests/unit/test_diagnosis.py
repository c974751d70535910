"""What needs a larger or an odder cluster than the lab. tests/cluster/test_doctor.py has the rest."""

import copy
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from gpuherd.cli import doctor, status
from gpuherd.diagnosis import install, nodes
from gpuherd.diagnosis.doctor import diagnose
from gpuherd.diagnosis.removal import plan_removal
from gpuherd.diagnosis.summary import summarise
from gpuherd.diagnosis.survey import Survey
from gpuherd.model.api import GpuPool, HerdNode, HerdNodeSpec
from gpuherd.model.core import Lease, LeaseSpec, Node, NodeInfo, NodeStatus
from gpuherd.model.crds import crds
from gpuherd.model.gpu import Inventory
from gpuherd.model.install import COMPONENT_LABEL
from gpuherd.model.manifests import ClusterRole, Crd, RoleBinding, ServiceAccount
from gpuherd.model.meta import ObjectMeta
from gpuherd.model.runtime import Runtime
from gpuherd.pools.node_status import Findings, node_status
from tests.helpers import gpu

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)


def survey_of(*objects):
    survey = Survey(defaultdict(list), defaultdict(list))
    for found in objects:
        survey.objects[type(found)].append(found)
    return survey


def herd_node(name, problem="", product="Flex", **findings):
    node = HerdNode(ObjectMeta(name, generation=1), HerdNodeSpec(mode="DRA", pool="p"))
    inventory = Inventory((gpu(product=product),), (problem,) if problem else ())
    return replace(node, status=node_status(node, inventory, Findings(**findings), NOW))


def test_a_troubled_fleet_still_fits_a_screen(capsys):
    fleet = [
        herd_node(f"n{n:04}", f"{n}: \x1b[2Jodd", f"model {n % 40}", registration_error="no kubelet")
        for n in range(5000)
    ]
    survey = survey_of(*fleet, *(GpuPool(ObjectMeta(f"pool-{n}")) for n in range(50)))
    status._print(summarise(survey, NOW), 5)
    screen = capsys.readouterr().out
    assert len(screen.splitlines()) <= 30
    assert "NotRegistered on nodes n0000, n0001, n0002 and 4997 more" in screen
    doctor._print(diagnose(survey, NOW), 5)
    report = capsys.readouterr().out
    assert "4995 more of GpuProblem" in report
    assert "\x1b" not in screen + report


@pytest.mark.parametrize(
    ("runtime", "cause"),
    [
        (Runtime("containerd", "v1.6.20~ds1"), "has no CDI"),
        (Runtime("containerd", "1.7.24", False, ("/var/run/cdi",)), "turned off"),
        (Runtime("containerd", "2.1.4-k3s1", True, ("/etc/cdi",)), "reads CDI specs from /etc/cdi"),
        (Runtime("containerd", "2.1.4-k3s1", None, ("/etc/cdi", "/run/cdi/")), ""),
        (Runtime("containerd", ""), ""),
        (Runtime("cri-o", "1.31.0"), ""),
    ],
)
def test_only_what_a_runtime_states_counts_against_it(runtime, cause):
    problem = runtime.cdi_problem("/var/run/cdi")
    assert cause in problem
    assert bool(problem) == bool(cause)


def test_an_old_runtime_shows_in_the_node():
    node = Node(ObjectMeta("n"), NodeStatus(node_info=NodeInfo("containerd://1.6.20")))
    (found,) = nodes.old_runtimes(survey_of(node, herd_node("n")))
    assert (found.code, found.fix) == ("RuntimeWithoutCDI", "upgrade it to 1.7 or later")


def test_a_crd_is_stale_if_it_lacks_something_and_not_if_it_has_more():
    def messages(edit):
        edited = copy.deepcopy(crds())
        edit(
            edited[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
        )
        installed = (Crd(ObjectMeta(crd["metadata"]["name"]), crd["spec"]) for crd in edited)
        return [found.message.partition("lacks ")[2] for found in install.stale_crds(survey_of(*installed))]

    assert messages(lambda fields: fields.update(newer={"type": "string"})) == []
    assert messages(lambda fields: fields["mode"]["enum"].remove("Observe")) == [
        "field v1alpha1.spec.mode=Observe"
    ]
    assert len(list(install.stale_crds(survey_of()))) == 2


def test_a_role_binding_that_stayed_behind_in_another_namespace():
    labels = {COMPONENT_LABEL: "controller"}
    account = ServiceAccount(ObjectMeta("gpuherd-controller", "gpus", labels=labels))
    binding = RoleBinding(ObjectMeta("gpuherd-controller", "default", labels=labels))
    (found,) = install.wrong_bindings(survey_of(account, binding))
    assert "is in namespace default, but the controller runs as gpus/gpuherd-controller" in found.message


@pytest.mark.parametrize(("renewed", "holder"), [("11:59:30", "pod"), ("11:50:00", None)])
def test_a_lease_that_nobody_renews_has_no_leader(renewed, holder):
    spec = LeaseSpec(holder_identity="pod_1a2b", renew_time=f"2026-01-01T{renewed}.000000Z")
    assert install.leader(survey_of(Lease(ObjectMeta("l"), spec)), NOW) == holder


def test_a_users_own_role_with_gpuherds_label_is_not_removed():
    roles = [ClusterRole(ObjectMeta(name)) for name in ("gpuherd-viewers", "team-gpuherd-agent")]
    assert plan_removal(survey_of(*roles)).removed == roles[1:]
