"""Notes what a call's `io_callback`s return."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxtui.jax_internals.hooks.registry import patch
from jaxtui.jax_internals.ir.io_answers import IoAnswers

_listening: list[IoAnswers] = []


@contextmanager
def noted_in(answers: IoAnswers) -> Iterator[None]:
    """Callbacks come on any thread, so the block must wait for its computations."""
    _noting.install()
    _listening.append(answers)
    try:
        yield
    finally:
        _listening.remove(answers)


@patch("jax._src.callback:io_callback_impl")
def _noting(call: Any) -> Any:
    def call_and_note(*arguments: Any, callback: Any, **params: Any) -> Any:
        results = call(*arguments, callback=callback, **params)
        for answers in list(_listening) if results else ():
            answers.note(callback, arguments, results)
        return results

    return call_and_note
