"""A terminal debugger for JAX."""

# Every JAX program in the environment imports this file, through plugin.py, and `jaxtui run` must
# not import JAX before the program does: so each function imports what it needs when it is called.
import sys as _sys
from contextlib import AbstractContextManager as _Block
from os import PathLike as _PathLike
from typing import TYPE_CHECKING, Any, TypeVar, overload

if TYPE_CHECKING:
    from jaxtui.values.stop import Stop

__all__ = ["breakpoint", "install", "layers", "load", "watch"]

_T = TypeVar("_T")


@overload
def breakpoint(when: Any = True, *, token: None = None, **keywords: Any) -> None: ...
@overload
def breakpoint(when: Any = True, *, token: _T, **keywords: Any) -> _T: ...
def breakpoint(when: Any = True, *, token: Any = None, **keywords: Any) -> Any:
    """Stop here if `when` holds. It is tested on the device, and a `vmap` batch is one stop.

    Args:
        when: A boolean or boolean array ("any"); "nan", "inf" or "nonfinite", for the float arrays
            in this frame; or a Python expression over the frame, in a string.
        token: An array or pytree to return, with its gradient intact. Assigning to its variable at
            the stop changes what is returned.
        name: Shown at the stop, and accepted by `disable` and `enable`.
        ignore: Pass this many hits first.
        every: Stop on each hit whose number is a multiple of this.
        num_frames, filter_frames, ordered: As for `jax.debug.breakpoint`.
    """
    from jaxtui.capture.breakpoint import break_at

    return break_at(_sys._getframe(1), {"when": when, "token": token, **keywords}, strict=True)


def watch(x: _T, name: str, when: Any = None) -> _T:
    """Return `x`, an array or pytree, and keep a history of its statistics and its gradient's.

    Use the result in place of `x`: the gradient is what flows back through it. If `when` holds for
    the value or for the gradient, stop. It is "nan", "inf", "nonfinite" or an expression in `x`.
    """
    from jaxtui.capture.watch import watch_at

    watched: _T = watch_at(_sys._getframe(1), x, name, when)
    return watched


def layers() -> _Block[None]:
    """In this block, record each NNX, Linen or Equinox module's output and its gradient.

    A stop lists them in call order. A function that was compiled outside the block is compiled
    once more for it.
    """
    from jaxtui.capture.layers import recording

    return recording()


def install() -> None:
    """Make every `jax.debug.breakpoint` that names no other backend a `jaxtui.breakpoint`."""
    from jaxtui.capture import install

    install.install()


def load(path: str | _PathLike[str]) -> "Stop":
    """Read a dump: `load(path).locals["x"]` is a NumPy array, and `.frames` has the callers.

    Nothing in the file is run. Arrays are read-only, and come from the disk when they are used.
    A file that is damaged, or no dump, raises ValueError.
    """
    from jaxtui.dumps.reading import Dump

    return Dump(path).stop(checks_at_once=True)
