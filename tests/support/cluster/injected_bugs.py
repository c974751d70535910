"""gpuherd with a bug in it, for the soak's checker to find: `python injected_bugs.py BUG ARGUMENT...`."""

import sys
import time
from unittest import mock

from msgspec.structs import replace

from gpuherd.accounting import availability, gpu_rows
from gpuherd.agent import status_writer
from gpuherd.apis.gpuherd.faults import CardRecords
from gpuherd.cli.main import main
from gpuherd.device_plugin import slots
from gpuherd.device_plugin.agent import fractional, held_slots
from gpuherd.dra import slices
from gpuherd.dra.agent import devices, prepare
from gpuherd.eviction import planner
from gpuherd.health import registry
from gpuherd.labels import gpus
from gpuherd.node_state import checkpoint
from gpuherd.repair.agent import card_repair, checks, obstacles


def override(owner, name, value):
    """Unlike an assignment, this fails if the code no longer has that name."""
    mock.patch.object(owner, name, value).start()


def oversell():
    """The slices offer ten times the memory and compute, and the agent does not check."""
    override(devices, "check_overcommit", lambda *_: None)
    real = slices.gpu_capacity
    # With too many shares as well, `settles` would object before any pod had come.
    override(
        slices,
        "gpu_capacity",
        lambda *facts: {
            kind: amount if kind == "shares" else 10 * amount for kind, amount in real(*facts).items()
        },
    )


def show_all_gpus():
    """A fractional pod's CDI file has every GPU of the node."""
    write, real = fractional.FractionalAllocator._write_files, fractional.edits_for_shares

    def with_all(self, *arguments):
        everything = list(map(fractional.AssignedGpu, self._inventory.usable.values()))
        override(fractional, "edits_for_shares", lambda _, *rest: real(everything, *rest))
        return write(self, *arguments)

    override(fractional.FractionalAllocator, "_write_files", with_all)


def evict_the_neighbours():
    """One GPU's fault counts for all on its node."""
    causes = planner._causes
    override(
        planner,
        "_causes",
        lambda taints, _, gpus: (cause for name in gpus for cause in causes(taints, name, gpus)),
    )


def withdraw_held_slots():
    """A restarting kubelet finds the slots of a faulty GPU unhealthy."""
    real = slots._plain
    override(slots, "_plain", lambda *facts: real(*facts[:-1], readmitting=False))


def count_sick_shares_against_the_node():
    """The pods of a faulty GPU take up the slots of its neighbours."""
    override(held_slots, "_shares", lambda *_: {})


def show_all_as_healthy():
    override(gpu_rows, "availability", lambda *_: availability.Availability("Healthy", None, ""))


def forget_on_restart():
    """Neither the state file nor the HerdNode brings a fault back."""
    load = checkpoint.CheckpointStore._load
    override(checkpoint.CheckpointStore, "_load", lambda self: replace(load(self), cards=CardRecords()))
    override(registry.CardRegistry, "adopt", lambda *_: None)


def label_the_process():
    """A label depends on which process has made it."""
    real, birth = gpus.neutral_labels, str(time.time_ns())
    override(gpus, "neutral_labels", lambda found: real(found) | {"gpuherd.io/gpu.product": birth})


def leak_claims():
    """A claim that is unprepared stays in the checkpoint."""
    override(prepare.ClaimPreparer, "_forget", lambda *_: None)


def keep_writing():
    """The status is written whether or not it has changed."""

    async def write(self, node, status):
        self._herd_nodes.store_write(await self._client.json_patch(node, {"/status": status}))

    override(status_writer.StatusWriter, "write", write)


def overlook_processes():
    """A process that has a card open is not in the way of its reset."""
    override(obstacles, "device_users", lambda *_: [])


def reset_twice():
    real = card_repair.CardRepair._reset

    async def twice(self):
        await real(self)
        await real(self)

    override(card_repair.CardRepair, "_reset", twice)


def overlook_the_link():
    """A card passes its checks however narrow its link has become."""
    override(checks, "link_widths", lambda *_: {})


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    main()
