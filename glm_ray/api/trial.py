"""Compiles clients' grammars in a process of their own, before any server process does.

A small schema can overflow llguidance's stack, or keep it busy for minutes. This file is also that process's
program, so it imports nothing of glm-ray.
"""

import json
import re
import resource
import subprocess
import sys
import threading
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

TIMEOUT_S = 20
_STACK_BYTES = 4 * 2**20  # a replica compiles on a larger one
_MEMORY_BYTES = 2 * 2**30
_running = threading.BoundedSemaphore(4)


@lru_cache(maxsize=32)  # an agent sends the same tools with every turn
def faults(*sources: str) -> list[str | None]:
    """Why each doesn't compile, or None. Raises TimeoutError, which is not remembered."""
    given, command = json.dumps(sources).encode(), [sys.executable, "-P", __file__]
    with _running:
        try:
            trial = subprocess.run(command, input=given, capture_output=True, timeout=TIMEOUT_S, check=False)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
    if trial.returncode > 0:
        raise RuntimeError(f"the grammar compiler did not start: {trial.stderr[-500:]!r}")
    found = [json.loads(line) for line in trial.stdout.splitlines()]
    return found + ["it is too deep or too large to compile"] * (len(sources) - len(found))


def _compile(sources: list[str]) -> None:
    tokenizer = LLTokenizer("byte")
    for source in (re.sub(r"<\[[\d,]+\]>", "<[256]>", each) for each in sources):  # an id that this tokenizer has
        error = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False)).get_error()
        cause = error.partition("\n")[0].split("): ", 1)[-1][:300]
        print(json.dumps("it has too many parts" if "symbols.len()" in cause else cause or None), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[json.load(sys.stdin)]).start()
