"""Admits the fractional pods that had not started when their resource went back to a vendor's plugin.

Such a pod may be pulling its image or running an init container. It would get its GPUs in
`PreStartContainer`, but the kubelet now sends that call to the vendor's plugin.
"""

import logging
from collections.abc import Collection

from gpuherd.device_plugin.agent.assignments import KubeletAssignments
from gpuherd.device_plugin.agent.fractional import FractionalAllocator
from gpuherd.util.errors import HerdError

log = logging.getLogger(__name__)


async def admit_unstarted_pods(
    given_back: Collection[str], assignments: KubeletAssignments, allocator: FractionalAllocator
) -> None:
    """Admits each pod that has slots of a resource in `given_back`, unless it has been admitted or refused.

    A pod that fails is tried again by the next call.
    """
    entries = assignments.entries
    for entry in entries:
        uid = entry.pod_uid
        if not entry.fractional or entry.resource not in given_back:
            continue
        if allocator.has_decided(uid) or not assignments.has_pod_dir(uid):
            continue
        try:
            await allocator.pre_start([entry], entries)
        except (HerdError, OSError) as error:
            log.warning("pod %s cannot start under the vendor's plugin: %s", uid, error)
