"""What an agent cannot read or use on its node."""

from typing import Annotated, Literal

from msgspec import Meta, field

from gpuherd.util.codec import Record

ProblemCode = Literal[
    "Other", "NoDriver", "DriverNotReady", "GpuUnreachable", "NotOffered", "ServedWithoutCdi"
]

# What a problem's message says between its subject and its cause.
_CONSEQUENCES: dict[ProblemCode, str] = {
    "NotOffered": "not offered",
    "ServedWithoutCdi": "served through NVIDIA's runtime",
}
_BEFORE_FIX = "; "


class Problem(Record, frozen=True):
    """Something that an agent cannot read or use, such as a card with no driver."""

    subject: Annotated[
        str, Meta(description="What has the problem: a GPU's name, a card's PCI address, or a path.")
    ] = ""
    cause: Annotated[str, Meta(description="What is wrong.")] = ""
    fix: Annotated[str, Meta(description="What to do about it, if the agent knows.")] = ""
    code: Annotated[ProblemCode, Meta(description="The kind of problem, for programs to act on.")] = "Other"
    pci_id: Annotated[str, Meta(description="The PCI ID of a card that has no driver.")] = field(
        default="", name="pciID"
    )

    @property
    def advice(self) -> str:
        """The cause, followed by the fix if there is one."""
        return f"{self.cause}{_BEFORE_FIX}{self.fix}" if self.fix else self.cause

    @property
    def message(self) -> str:
        """The whole problem in one line."""
        return ": ".join(filter(None, (self.subject, _CONSEQUENCES.get(self.code), self.advice)))


def split_advice(text: str) -> tuple[str, str]:
    """Returns the cause and the fix in a text of the form of `Problem.advice`. The fix may be empty.

    This is for a field that holds only text, such as a condition's message.
    """
    cause, _, fix = text.partition(_BEFORE_FIX)
    return cause, fix
