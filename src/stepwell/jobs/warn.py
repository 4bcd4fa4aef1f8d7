"""Issues warnings that point at the user's line, however deep in the library they arise."""

import inspect
import warnings

# The packages whose frames lie between the user's call and a warning. torch wraps every step().
_LIBRARIES = frozenset({"stepwell", "torch", "contextlib"})


def warn(message: str) -> None:
    """Issue a ``UserWarning`` at the innermost line that is outside stepwell and torch.

    A thread of torch's own has no such line. The warning then points at this function's caller.
    """
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"stepwell: {message}", stacklevel=level if frame else 2)
