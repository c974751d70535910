"""Users' Go templates, run in a child process."""

from gpuherd.labels.matching import Matched, RuleError
from gpuherd.util.worker import OutOfMemoryError, OutOfTimeError, Worker

SECONDS = 1
MAX_BYTES = 256 * 2**20
MAX_OUTPUT = 128 * 1024


class Templates(Worker):
    """Runs users' Go templates in a child process, with limits on time and memory."""

    def __init__(self) -> None:
        super().__init__("a template", "gpuherd.labels.worker.templates_child")
        # By template: the size of the input with which it exceeded a limit, and the cause. The template is
        # not tried again on an input that large, but still runs for nodes with smaller inputs.
        self.refused: dict[str, tuple[int, str]] = {}
        # By template: its last input and output. Nodes that differ mostly agree in what one rule matches.
        self._last: dict[str, tuple[list[Matched], str]] = {}

    def stop(self) -> None:
        self._last.clear()
        super().stop()

    def expand(self, template: str, matches: list[Matched]) -> str:
        """Runs the template on each match, and returns the joined output. Raises RuleError."""
        if (last := self._last.get(template)) and last[0] == matches:
            return last[1]
        size = sum(
            len(elements) for match in matches for source in match.values() for elements in source.values()
        )
        if template not in self.refused or size < self.refused[template][0]:
            try:
                self._last[template] = matches, str(self.call(template, matches))
                return self._last[template][1]
            except OutOfTimeError:
                self.refused[template] = size, f"its template runs for more than {SECONDS} s"
            except OutOfMemoryError:
                self.refused[template] = (
                    size,
                    f"its template needs more than {MAX_BYTES // 2**20} MiB of memory",
                )
        raise RuleError(self.refused[template][1])
