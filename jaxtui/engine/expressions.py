"""Compiles what the user types. It imports no JAX."""

import ast
import functools
from types import CodeType

PROMPT_FILENAME = "<jaxtui prompt>"


@functools.lru_cache(maxsize=256)
def compile_expression(expression: str) -> CodeType:
    return compile(expression.strip(), PROMPT_FILENAME, "eval")


def parses(source: str, mode: str) -> bool:
    try:
        ast.parse(source, mode=mode)
    except (SyntaxError, ValueError):
        return False
    return True
