"""What the process that reads the features tells the agent."""

from gpuherd.model.codec import Record
from gpuherd.model.features import SourceReport
from gpuherd.model.label_settings import Core
from gpuherd.model.meta import Timestamp


class Readings(Record, frozen=True):
    sources: dict[str, SourceReport]
    problems: tuple[str, ...]
    core: Core
    machine: str  # the name of its model
    expiry: Timestamp | None
