"""What differs between array libraries. None is imported unless the caller has imported it."""

import math
import numbers
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol, TypeVar

HOST = -1
_DLPACK_CUDA_TYPES = (2, 13)  # Device memory, and managed memory.
_NO_SYNCHRONISATION = -1


class Tensor(Protocol):
    """A PyTorch tensor, a NumPy or CuPy array, or anything else that speaks DLPack."""

    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


TensorT = TypeVar("TensorT", bound=Tensor)


def _library_of(value: object, name: str, kind: str) -> ModuleType | None:
    library = sys.modules.get(name)
    return library if library and isinstance(value, getattr(library, kind)) else None


def _torch_of(value: object) -> ModuleType | None:
    return _library_of(value, "torch", "Tensor")


def _cupy_of(value: object) -> ModuleType | None:
    return _library_of(value, "cupy", "ndarray")


def shape_of(name: str, value: Any) -> tuple[int, ...]:
    if not (hasattr(value, "__dlpack__") and hasattr(value, "shape")):
        raise TypeError(f"{name} must be a tensor, but is of type {type(value).__name__}")
    return tuple(value.shape)


def device_of(value: Any) -> int:
    """The CUDA device that holds a tensor, or `HOST`."""
    if _torch_of(value):
        return int(value.get_device()) if value.is_cuda else HOST
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return int(index) if kind in _DLPACK_CUDA_TYPES else HOST


def current_stream(value: Any, device: int) -> int:
    """The stream that the tensor's library is queueing on, or the default one."""
    if device == HOST:
        return 0
    if torch := _torch_of(value):
        return int(torch.cuda.current_stream(device).cuda_stream)
    if cupy := _cupy_of(value):
        return int(cupy.cuda.get_current_stream(device).ptr)
    return 0


def empty(like: Any, shape: Sequence[int], *, float32: bool = False) -> Any:
    """A new tensor of the same library and device, and by default of the same type."""
    if torch := _torch_of(like):
        return like.new_empty(shape, dtype=torch.float32 if float32 else like.dtype)
    if cupy := _cupy_of(like):
        with like.device:
            return cupy.empty(shape, cupy.float32 if float32 else like.dtype)
    if not hasattr(like, "__array_namespace__"):
        numpy = sys.modules.get("numpy")  # Before version 2, it has no array namespace.
        if numpy and isinstance(like, numpy.ndarray):
            return numpy.empty(shape, numpy.float32 if float32 else like.dtype)
        raise TypeError(f"cannot make a result of type {type(like).__name__}; use NumPy or PyTorch")
    library = like.__array_namespace__()
    return library.empty(
        shape, dtype=library.float32 if float32 else like.dtype, device=like.device
    )


def export(name: str, value: Any) -> object:
    """An argument as the extension reads it. A tensor is never copied, and no stream waits."""
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [export(name, item) for item in value]
    if isinstance(value, numbers.Integral):
        return int(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    try:
        if torch := _torch_of(value):
            return torch.utils.dlpack.to_dlpack(value)
        if device_of(value) != HOST:
            return value.__dlpack__(stream=_NO_SYNCHRONISATION)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot pass through DLPack: {error}") from error
    return value


def number(name: str, value: Any) -> object:
    """A number or a flag, from whatever holds it. Reading a GPU's tensor waits for its stream."""
    if not (hasattr(value, "shape") and hasattr(value, "item")):
        return value
    if (count := math.prod(value.shape)) != 1:
        raise TypeError(f"{name} must be one value, but is a tensor of {count}")
    return value.item()


def pair(name: str, value: Any) -> object:
    if isinstance(value, (list, tuple)) or tuple(getattr(value, "shape", ())) == (2,):
        return [number(name, item) for item in value]
    return value


def as_host_float32(value: Any) -> object:
    """A tensor of any type and device, as the engine reads it. This may copy."""
    if torch := _torch_of(value):
        value = value.detach().to("cpu", torch.float32)
    elif _cupy_of(value):
        value = value.get()
    if numpy := _library_of(value, "numpy", "ndarray"):
        value = value.astype(numpy.float32, copy=False)
    return export("prompt_embeds", value)
