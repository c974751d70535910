"""The process that runs users' Go templates."""

from functools import lru_cache
from typing import Any

import gotpl
from gotpl.funcs.sprig import hermetic_text_func_map

from gpuherd.labels.matching import Matched, RuleError
from gpuherd.labels.worker.templates import MAX_BYTES, MAX_OUTPUT, SECONDS
from gpuherd.util.worker_child import serve, start_clock

# Sprig's functions for time, randomness and the environment are left out, since they would change a label
# although the node has not changed.
_FUNCTIONS = {
    name: function
    for name, function in hermetic_text_func_map().items()
    if not name.startswith(("rand", "gen", "shuffle", "bcrypt", "htpasswd", "encrypt", "ago"))
}


def _index(value: Any, *keys: Any) -> Any:
    """Implements Go's `index`, for which a missing attribute is empty. The library's own gives no value."""
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key, "")
        elif isinstance(key, int) and 0 <= key < len(value):
            value = value.encode()[key] if isinstance(value, str) else value[key]
        else:
            raise IndexError(f"index out of range: {key}")
    return value


@lru_cache(maxsize=256)
def _compiled(template: str) -> gotpl.Template:
    budget = gotpl.ExecutionBudget(max_output_chars=MAX_OUTPUT)
    functions = _FUNCTIONS | {"index": _index}
    return gotpl.Template(template, functions=functions, missing_key="error", budget=budget)


def _expand(template: str, matches: list[Matched]) -> str:
    start_clock(SECONDS)
    try:
        text = "\n".join(map(_compiled(template).render, matches))
        if len(text.encode()) > MAX_OUTPUT:  # which also refuses half a character
            raise ValueError(f"it gives more than {MAX_OUTPUT // 1024} KiB")
    except Exception as error:  # a function raises whatever its arguments cause
        if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
            raise MemoryError from None
        cause = " ".join(str(error).split())[:200].encode(errors="replace").decode()
        raise RuleError(f"its template fails: {cause}") from None
    return text


if __name__ == "__main__":
    serve(_expand, MAX_BYTES)
