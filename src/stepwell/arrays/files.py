"""Checkpoints as safetensors files. docs/formats.md describes the format."""

import errno
import json
import math
import os
import tempfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from stepwell.arrays.checkpoint import check_version
from stepwell.arrays.entries import Entry
from stepwell.arrays.ndarrays import to_host
from stepwell.types import Array

# Slack in the size limit, so that another small model's checkpoint is read and the error can name
# the mismatch.
_SPARE_BYTES = 1 << 20
_MOST_HEADER_BYTES = 100_000_000  # safetensors refuses a larger header.
_TOO_MANY = (
    "cannot save {}: the list of its parameters is over safetensors' limit of 100 MB, so it could "
    "not be loaded; join small parameters, or pickle the optimizer"
)
_SPARE_SLOTS = 6  # Slots that options such as ema_decay add to a rule's own.


def _checksum(description: str, tensors: Mapping[str, Array]) -> str:
    crc = zlib.crc32(description.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(f"{name} {tensors[name].dtype.name}".encode(), crc)
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8), crc)
    return f"{crc:08x}"


def _check_replaceable(target: Path) -> None:
    """Raise ``OSError`` if the target exists and is not a writable regular file.

    A rename checks only the folder's permissions, and would also replace a device or a pipe.
    """
    if not target.exists():
        return
    if not target.is_file():
        raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a plain file")
    if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "The file is read-only")


def _check_loadable(draft: Path, path: object) -> None:
    with draft.open("rb") as file:
        header = int.from_bytes(file.read(8), "little")
    if header > _MOST_HEADER_BYTES:
        raise ValueError(_TOO_MANY.format(path))


def write(path: str | os.PathLike[str], checkpoint: Mapping[str, Any]) -> None:
    """Write a checkpoint atomically. After an error, any old file is unchanged."""
    params, tensors = {}, {}
    for position, (key, saved) in enumerate(checkpoint["params"].items()):
        params[str(key)] = saved
        for name, value in checkpoint["state"][key].items():
            tensors[f"{position}/{name}"] = np.asarray(to_host(value), order="C")
    description = json.dumps(params)
    metadata = {
        "format": "stepwell",
        "format_version": str(checkpoint["format_version"]),
        "params": description,
        "crc32": _checksum(description, tensors),
    }
    target = Path(path).resolve()
    try:
        _check_replaceable(target)
        # A folder, since safetensors makes a temporary file of its own beside the one it writes.
        with tempfile.TemporaryDirectory(".stepwell.tmp", ".", target.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch()  # Creates the file with the default permissions.
            mode = (target if target.exists() else draft).stat().st_mode
            safetensors.numpy.save_file(tensors, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            _check_loadable(draft, path)
            draft.chmod(mode)
            draft.replace(target)
    except safetensors.SafetensorError as error:
        if "header too large" in str(error).lower():  # Newer safetensors checks this on writing.
            raise ValueError(_TOO_MANY.format(path)) from error
        raise OSError(f"cannot save {path}: {error}") from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _max_file_bytes(entry: Entry) -> int:
    """Return an upper bound on the bytes that one parameter takes in a checkpoint file.

    The bound counts every array as float64, and allows for JSON escapes in the text.
    """
    arrays = len(entry.recipe.rule.state) + _SPARE_SLOTS
    elements = math.prod(max(size, 1) for size in entry.param.shape)
    shaped = (slot.shape for slot in entry.setting().plan.slots.values() if slot.shape)
    elements = arrays * elements + sum(math.prod(sizes(entry.param.shape)) for sizes in shaped)
    return 8 * elements + 512 * arrays + 16 * len(repr((entry.key, entry.recipe)))


def read(path: str | os.PathLike[str], entries: Collection[Entry]) -> dict[str, Any]:
    """Read a checkpoint file, or raise ``ValueError`` with a clause that says what is wrong.

    A file that is too large to be the state of ``entries`` is refused before it is loaded.
    """
    with Path(path).open("rb") as raw:  # Also raises the usual OSError, which names the path.
        size = os.fstat(raw.fileno()).st_size
    if size > _SPARE_BYTES + sum(map(_max_file_bytes, entries)):
        raise ValueError(f"its {size:,} bytes are more than these parameters' state could take")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "stepwell":
                raise ValueError("it is a safetensors file, but not a stepwell checkpoint")
            version = metadata.get("format_version", "")
            check_version(int(version) if version.isdecimal() else version)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated, damaged or not a safetensors file ({error})") from error
    except TypeError as error:
        raise ValueError(f"{error}; NumPy knows bfloat16 once ml_dtypes is imported") from error
    except AttributeError as error:
        raise ValueError(f"it holds a tensor of a type that NumPy lacks ({error})") from error
    if _checksum(metadata.get("params", ""), tensors) != metadata.get("crc32"):
        raise ValueError("it is damaged: the checksum does not match")
    try:
        params = {**json.loads(metadata["params"])}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its list of parameters is malformed: {error}") from error
    states: dict[str, dict[str, np.ndarray]] = {
        str(position): {} for position in range(len(params))
    }
    for name, tensor in tensors.items():
        position, _, slot = name.partition("/")
        if position not in states:
            raise ValueError(f"its tensor {name!r} belongs to no parameter")
        states[position][slot] = tensor
    state = dict(zip(params, states.values(), strict=True))
    return {"format_version": int(version), "params": params, "state": state}
