"""The constants of .tx text: literal values, tensors of a safetensors file, and digests."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from texpr.dsl.tensor import Tensor, constant, held
from texpr.errors import InvalidValue, MissingFile, ParseError
from texpr.ir import program
from texpr.ir.dtypes import F8E4M3, F8E5M2, Array, DType
from texpr.ir.text import constants_by_digest

Declared = tuple[DType, list[int | None] | None]
_EIGHT_BIT_FLOATS = {"F8_E4M3": F8E4M3, "F8_E5M2": F8E5M2}


def read(arguments: list[Any], declared: Declared | None, folder: Path) -> Tensor:
    source = None
    if len(arguments) == 2 and all(isinstance(argument, str) for argument in arguments):
        source = (str((folder / arguments[0]).absolute()), arguments[1])
        array = _from_file(*source)
    elif len(arguments) == 1 and isinstance(arguments[0], str):
        found = constants_by_digest.get(arguments[0].removeprefix("sha256:"))
        if found is None:
            raise InvalidValue(
                f"{arguments[0]} names no constant that is in memory; "
                'write constant("weights.safetensors", "name") to read one from a file'
            )
        array = found.array
    elif len(arguments) == 1:
        array = _from_literal(arguments[0], declared)
    else:
        raise ParseError('a constant is constant([1, 2], f32) or constant("weights.safetensors", "name")')
    if declared and (array.dtype != declared[0].numpy or declared[1] not in (None, list(array.shape))):
        raise InvalidValue(f"the constant is {array.dtype}{list(array.shape)}, not {declared[0]}{declared[1] or ''}")
    return held(array, source)


def _from_literal(values: Any, declared: Declared | None) -> Array:
    try:
        if declared is None:
            stage = constant(values).stage
            assert isinstance(stage, program.Constant)
            return stage.array
        array: Array = np.array(values, declared[0].numpy)
        return array if declared[1] is None else array.reshape([-2 if n is None else n for n in declared[1]])
    except ValueError as error:
        raise InvalidValue(f"bad values for a constant: {error}") from None


def _raw(path: str, key: str, dtype: DType) -> Array:
    """Reads a tensor of a type that safetensors cannot give to NumPy, from a file that it has already checked."""
    with open(path, "rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]
        start, end = entry["data_offsets"]
        return np.fromfile(file, np.uint8, end - start, offset=start).view(dtype.numpy).reshape(entry["shape"])


def _from_file(path: str, key: str) -> Array:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise MissingFile(f"there is no file {path}")
    try:
        with safe_open(path, "numpy") as file:
            if dtype := _EIGHT_BIT_FLOATS.get(file.get_slice(key).get_dtype()):
                return _raw(path, key, dtype)
            array: Array = file.get_tensor(key)
    except SafetensorError as error:
        raise ParseError(f"cannot read {key!r} from {path}: {error}") from None
    return array
