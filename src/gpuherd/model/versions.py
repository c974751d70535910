"""Version numbers, and all that differs between versions of Kubernetes."""

import re
from typing import NamedTuple


class KubeVersion(NamedTuple):
    major: int
    minor: int

    @classmethod
    def parse(cls, git_version: str) -> "KubeVersion":
        """Read `v1.34.3` and its vendor forms, such as `v1.34.1-eks-113cf36`."""
        major, minor, *_ = map(int, re.findall("[0-9]+", git_version))
        return cls(major, minor)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def checks_capacity_by_slot(self) -> bool:
        """Whether the scheduler has the defect of kubernetes/kubernetes#133705.

        With DRAConsumableCapacity on, it checks a request's Nth device against the capacity of the
        slice's Nth entry as well, and crashes if the slice has no such entry.
        """
        return self == (1, 34)


def semver(driver_version: str) -> str | None:
    """The first three numbers as strict SemVer; one invalid version gets a whole slice refused."""
    found = re.search(r"[0-9]+(\.[0-9]+){0,2}", driver_version)
    if not found:
        return None
    numbers = [part.lstrip("0") or "0" for part in found[0].split(".")]
    if any(len(number) > 18 for number in numbers):  # they are compared as 64-bit integers
        return None
    return ".".join([*numbers, "0", "0"][:3])
