"""A claim that the real kube-controller-manager has left allocated. The node has no kubelet."""

from gpuherd.lab.gpu_models import a100
from gpuherd.lab.lab import Lab, LabSpec
from gpuherd.lab.process import wait_until
from tests.support.cluster.queries import patch
from tests.support.cluster.quota_tenant import QuotaTenant
from tests.support.cluster.tenant import request


def test_a_gpu_is_freed_though_kubernetes_has_missed_the_end_of_its_pod(tmp_path):
    spec = LabSpec({"node": (a100("0000:10:00.0"),)}, kubelets=False, pool={"mode": "DRA"})
    with Lab.temporary(tmp_path, spec) as lab:
        tenant = QuotaTenant(lab, "team")
        tenant.claim("held", request())
        tenant.template("whole", request())

        def add(name, **claim):
            lab.apply(
                tenant.manifest(
                    name, {"cpu": "1m"}, resourceClaims=[{"name": "gpu", **claim}] if claim else []
                )
            )

        def users():
            return tenant.get("resourceclaim/held")["status"].get("reservedFor", [])

        add("first", resourceClaimName="held")
        wait_until("its node", lambda: tenant.specs()["first"].get("nodeName"))
        # The controller manager ignores a pod that names no claim, as it does one that its watch has missed.
        add("unseen")
        unseen = {"resource": "pods", "name": "unseen", "uid": tenant.get("pod/unseen")["metadata"]["uid"]}
        status = {"reservedFor": [*users(), unseen]}
        patch(lab, "resourceclaim/held", "--namespace=team", "--subresource=status", status=status)
        tenant.kubectl("delete", "pod/first", "--force")
        wait_until("the controller manager to look at the claim", lambda: users() == [unseen])
        tenant.kubectl("delete", "pod/unseen", "--force")

        add("next", resourceClaimTemplateName="whole")

        wait_until("the next pod's node", lambda: tenant.specs()["next"].get("nodeName"))
        assert users() == []
