"""Users' Go templates, run in a child process."""

from gpuherd.labels.matching import Matched, RuleError
from gpuherd.support.worker import OutOfMemoryError, OutOfTimeError, Worker

SECONDS = 1
MAX_BYTES = 256 * 2**20
MAX_OUTPUT = 128 * 1024  # characters


class Templates(Worker):
    def __init__(self) -> None:
        super().__init__("a template", "gpuherd.support.templates_child")
        self.refused: dict[str, str] = {}  # one that has gone past a limit is not tried on each further node

    def expand(self, template: str, matched: Matched) -> str:
        if template not in self.refused:
            try:
                return str(self.call(template, matched))
            except OutOfTimeError:
                self.refused[template] = f"its template runs for more than {SECONDS} s"
            except OutOfMemoryError:
                self.refused[template] = f"its template needs more than {MAX_BYTES // 2**20} MiB of memory"
        raise RuleError(self.refused[template])
