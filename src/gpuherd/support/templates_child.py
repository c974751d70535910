"""The process that runs users' Go templates."""

from functools import lru_cache

import gotpl
from gotpl.funcs.sprig import hermetic_text_func_map

from gpuherd.labels.matching import Matched, RuleError
from gpuherd.support.templates import MAX_BYTES, MAX_OUTPUT, SECONDS
from gpuherd.support.worker import serve, start_clock

# Without Sprig's clocks, dice and environment, by which a label would change with nothing changed.
_FUNCTIONS = {
    name: function
    for name, function in hermetic_text_func_map().items()
    if not name.startswith(("rand", "gen", "shuffle", "bcrypt", "htpasswd", "encrypt", "ago"))
}


@lru_cache(maxsize=256)
def _compiled(template: str) -> gotpl.Template:
    budget = gotpl.ExecutionBudget(max_output_chars=MAX_OUTPUT)
    return gotpl.Template(template, functions=_FUNCTIONS, missing_key="error", budget=budget)


def _expand(template: str, matched: Matched) -> str:
    start_clock(SECONDS)
    try:
        return _compiled(template).render(matched)
    except Exception as error:  # a function raises whatever its arguments cause
        if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
            raise MemoryError from None
        raise RuleError(f"its template fails: {' '.join(str(error).split())[:200]}") from None


if __name__ == "__main__":
    serve(_expand, MAX_BYTES)
