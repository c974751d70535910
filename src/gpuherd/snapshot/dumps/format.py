"""The format of a dump: a tar.gz with a manifest first, then JSON lines for each kind, then logs."""

from msgspec import field

from gpuherd.apis.k8s.meta import Timestamp
from gpuherd.util.codec import Record

FORMAT = 1  # raise this only if an older gpuherd would misread a dump, not for new files or fields
MANIFEST = "manifest.json"

MAX_BYTES = 2**30  # of the unpacked dump
MAX_LINE_BYTES = 16 * 2**20  # etcd stores no object of more than a tenth of that
MAX_FILES = 1000
MAX_OBJECTS = 1_000_000  # 5,000 busy nodes have about 120,000, and their Events


class Versioned(Record, frozen=True):
    """The part of a manifest that is the same in every version of the format."""

    format: int


class Manifest(Versioned, frozen=True):
    """The first file of a dump, which says when and from what the dump was taken, and what is missing."""

    gpuherd_version: str
    time: Timestamp
    server_version: str
    namespace: str  # the kubeconfig's, which `why` takes where none is given
    feature_gates: dict[str, bool] = field(default_factory=dict)
    not_served: tuple[str, ...] = ()  # the files of kinds that the cluster does not have
    unread: dict[str, str] = field(default_factory=dict)  # why a file is missing, by its name


def objects_file(plural: str, directory: str = "objects") -> str:
    """Returns the path, within a dump, of the file that holds one kind's objects."""
    return f"{directory}/{plural}.jsonl"
