"""The agent's record of its cards' health: readings in, faults out."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime

from gpuherd.agent.state import StateFile
from gpuherd.health.cards import Cards
from gpuherd.model.api import GpuStatus, HerdNode, HerdNodeSpec
from gpuherd.model.faults import Fault, Reading
from gpuherd.model.gpu import Inventory, gpu_name
from gpuherd.model.meta import Moment
from gpuherd.model.taints import CLEAR_PREFIX

log = logging.getLogger(__name__)

SYSFS, NVML, EVENTS = "sysfs", "nvml", "events"
_REPEAT_IN_LOG = 600.0


def _now() -> Moment:
    return Moment(datetime.now(UTC), time.monotonic())


class Health:
    """A fault may begin ahead of the disk, since a full one must not hide it. None ends ahead of it:
    a restart would bring the fault back, and evict the pods that had come meanwhile.
    """

    def __init__(self, state: StateFile, on_change: Callable[[], None]) -> None:
        self._state = state
        self.cards = Cards(state.current.cards)
        self.faults = self._faults()  # by card
        self.signals: Counter[tuple[str, str]] = Counter()  # samples, by card and signal
        self.last_xids: dict[str, int] = {}  # by card
        self.troubles: dict[str, str] = {}  # what cannot be watched, by who says so
        self._on_change = on_change
        self._logged_at: dict[tuple[str, str], float] = {}

    @property
    def settings(self) -> HerdNodeSpec:
        return self._state.current.settings or HerdNodeSpec()

    def observe(self, address: str, source: str, reading: Reading) -> None:
        if not (card := self.cards.by_address.get(address)):
            return
        before, now = card.record, _now()
        for signal in card.observe(source, reading, self.settings, now):
            self.signals[address, signal] += 1
            if signal.startswith("xid-"):
                self.last_xids[address] = int(signal.removeprefix("xid-"))
            if now.ticks - self._logged_at.get((address, signal), -math.inf) >= _REPEAT_IN_LOG:
                self._logged_at[address, signal] = now.ticks
                log.info("%s signals %s", gpu_name(address), signal)
        sources = [SYSFS] * card.record.on_bus + [NVML] * (card.record.vendor == "nvidia")
        card.recover(sources, self.settings, now)
        if card.record != before or "disk" in self.troubles:
            self._settle()

    def note_trouble(self, who: str, trouble: str) -> None:
        if trouble != self.troubles.get(who, ""):
            self.troubles.pop(who, None)
            if trouble:
                self.troubles[who] = trouble
                log.warning("%s", trouble)
            self._on_change()

    def identify(self, inventory: Inventory) -> None:
        self.cards.identify(inventory)
        self._settle()

    def follow(self, node: HerdNode, inventory: Inventory) -> None:
        """Do as people ask. Clearing a card that is gone, or making the HerdNode anew, forgets it."""
        self.cards.adopt(node.status.gpus)
        there = inventory.on_bus | {gpu.card for gpu in inventory.gpus}
        for address, card in list(self.cards.by_address.items()):
            named, fault = node.metadata.annotations.get(CLEAR_PREFIX + gpu_name(address)), card.record.fault
            if cleared := fault and named == fault.since.isoformat():
                card.clear(self.settings, _now())
            if address not in there and (cleared or not node.status.conditions):
                self.cards.forget(address)
        self._settle()

    def known(self, gpus: tuple[GpuStatus, ...]) -> tuple[GpuStatus, ...]:
        return tuple(filter(self.cards.knows, gpus))

    def _faults(self) -> dict[str, Fault]:
        records = (*self._state.stored.cards.present.items(), *self.cards.records.present.items())
        return {address: record.fault for address, record in records if record.fault}

    def _settle(self) -> None:
        lag = self._state.keep(cards=self.cards.records)
        before, self.faults = self.faults, self._faults()
        self.note_trouble("disk", lag and f"no fault can end until the state is saved: {lag}")
        for address in before.keys() - self.faults.keys():
            log.info("%s no longer has the fault %s", gpu_name(address), before[address].kind)
        for address, fault in self.faults.items():
            if fault != before.get(address):
                latched = "; it stays until it is cleared" * fault.latched
                log.warning(
                    "%s has the fault %s: %s%s", gpu_name(address), fault.kind, fault.message, latched
                )
        if self.faults != before:
            self._on_change()
