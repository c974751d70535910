"""Distinguishes a card that has lost its driver from a card whose driver is being loaded or reloaded."""

from collections.abc import Collection

# A kernel module unbinds and binds its cards one by one, within seconds of each other.
_SETTLING = 15.0
_RELOADING = 600.0  # a driver container may compile the module first


class DriverBindingTracker:
    """Tracks which driver each card is bound to.

    Only a card that was seen with its driver can lose it, so a driver may take any time to load at boot.
    """

    def __init__(self) -> None:
        self._bound: dict[str, str | None] = {}  # by address
        self._usual: dict[str, str] = {}
        self._changed_at: dict[str, float] = {}  # by driver
        self._loaded: dict[str, bool] = {}

    def is_bound(self, address: str, drivers: Collection[str]) -> bool:
        """Returns whether the card is bound to one of `drivers`. A card that is unread counts as bound."""
        return address not in self._bound or self._bound[address] in drivers

    def lost(
        self, address: str, bound: str | None, loaded: Collection[str], planned: bool, now: float
    ) -> str:
        """Records the card's current driver, and returns the driver that the card has lost, or "".

        A card that is bound to another driver, such as vfio-pci, was rebound on purpose, and has lost
        nothing.
        """
        before, self._bound[address] = self._bound.get(address), bound
        if bound:
            self._usual[address] = bound
        if not (usual := self._usual.get(address)):
            return ""
        is_loaded = usual in loaded or usual in self._bound.values()
        if bound != before or planned or is_loaded != self._loaded.get(usual):
            self._changed_at[usual] = now
        self._loaded[usual] = is_loaded
        timeout = _SETTLING if is_loaded else _RELOADING
        return usual if not bound and now - self._changed_at[usual] >= timeout else ""
