"""What HAMi's resources in a container mean. Unlike gpuherd's own amounts, they count for each GPU."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuherd.apis.external import hami
from gpuherd.apis.external.hami import HamiVendor
from gpuherd.util.quantity import Quantity
from gpuherd.vendors.resources import MILLICORES_PER_GPU

MILLICORES_PER_CORE = MILLICORES_PER_GPU // hami.ALL
MOST_MIB = 2**22  # no GPU has 4 TiB, so a larger number was written with a unit


class HamiAmounts(NamedTuple):
    """What a container takes of each of its GPUs. Exactly one of `memory` and `memory_percent` is set."""

    memory: int  # in bytes
    memory_percent: int
    millicores: int


def amounts_per_gpu(vendor: HamiVendor, named: Mapping[str, int]) -> HamiAmounts:
    """Returns the amounts of a container that names these of the vendor's resources, with HAMi's defaults.

    An amount of 0 asks for no particular memory, and so for all of it, but it does ask for no cores.
    """
    memory = named.get(vendor.memory, 0) * hami.MIB
    percent = min(named.get(hami.MEMORY_PERCENTAGE, 0), hami.ALL)
    # Only on NVIDIA's GPUs does a container that leaves its cores open share them.
    usual_cores = hami.ALL if vendor is hami.AMD or percent == hami.ALL else 0
    cores = min(named.get(vendor.cores, usual_cores), hami.ALL)
    return HamiAmounts(memory, 0 if memory else percent or hami.ALL, cores * MILLICORES_PER_CORE)


def percent_of(memory: int, percent: int) -> int:
    """Returns the bytes that a percentage of a GPU's memory comes to. HAMi rounds down to whole MiB."""
    if percent == hami.ALL:
        return memory
    return memory // hami.MIB * percent // hami.ALL * hami.MIB


def amounts_problem(vendor: HamiVendor, named: Mapping[str, int]) -> str:
    """Returns what is wrong with the amounts, in words that follow "asks for", or an empty string."""
    if (memory := named.get(vendor.memory, 0)) >= MOST_MIB:
        return (
            f"{Quantity(memory).shortest} of {vendor.memory}, which counts in MiB and takes no unit; "
            f"write {memory // hami.MIB}"
        )
    if (percent := named.get(hami.MEMORY_PERCENTAGE, 0)) > hami.ALL:
        return f"{percent} of {hami.MEMORY_PERCENTAGE}, which goes up to {hami.ALL}"
    if vendor is hami.AMD and not 1 <= (cores := named.get(vendor.cores, hami.ALL)) <= hami.ALL:
        return f"{cores} of {vendor.cores}, which goes from 1 to {hami.ALL}"
    return ""
