"""What a scheduler or a trainer does to a loaded model. The names are vLLM's, where it has them."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from lockstep._arrays import HOST, Tensor, device_of, shape_of
from lockstep._core import Engine

PauseMode = Literal["abort", "wait", "keep"]
Weights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_DEFAULT_STREAM = 1  # As DLPack numbers it. The engine reads after the work on that stream.


def _exported(pair: object) -> tuple[str, object]:
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError("weights must be a dict of tensors, or pairs of a name and a tensor")
    name: str = pair[0]
    tensor: Any = pair[1]
    shape_of(name, tensor)
    if hasattr(tensor, "detach"):
        tensor = tensor.detach()
    return name, tensor if device_of(tensor) == HOST else tensor.__dlpack__(stream=_DEFAULT_STREAM)


def _all_exported(weights: Weights) -> list[tuple[str, object]]:
    return list(map(_exported, weights.items() if isinstance(weights, Mapping) else weights))


class Controls:
    _engine: Engine

    @property
    def fingerprint(self) -> str:
        """Equal where two engines give the same bits. It follows the weights."""
        return self._engine.fingerprint()

    def pause_generation(
        self,
        *,
        mode: PauseMode = "abort",
        clear_cache: bool = True,
        wait_for_inflight_requests: bool = False,
    ) -> None:
        """Returns once no step runs. Later requests wait for `resume_generation`."""
        mode = "wait" if wait_for_inflight_requests else mode
        self._engine.pause({"mode": mode, "clear_cache": clear_cache})

    def resume_generation(self) -> None:
        self._engine.resume()

    def is_paused(self) -> bool:
        return self._engine.is_paused()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forgets every cached prefix, in host memory too. It always succeeds."""
        self._engine.reset_prefix_cache(bool(reset_running_requests))
        return True

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Gives back the memory. After level 2, the weights must come from an update."""
        self._engine.sleep({"level": level, "mode": mode})

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Wakes "weights" or "kv_cache", or by default both."""
        self._engine.wake_up({"tags": tags})

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping()

    def update_weights(self, weights: Weights) -> None:
        """Replaces some or all of the weights, as from `state_dict` or `named_parameters`."""
        self._engine.update_weights(_all_exported(weights))

    def update_weights_from_disk(self, model_path: str | os.PathLike[str]) -> None:
        self._engine.update_weights_from_disk({"model_path": os.fspath(model_path)})


class AsyncControls:
    """The same, for asyncio."""

    def _running(self) -> Controls:
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        return self._running().fingerprint

    async def pause_generation(
        self,
        *,
        mode: PauseMode = "abort",
        clear_cache: bool = True,
        wait_for_inflight_requests: bool = False,
    ) -> None:
        await asyncio.to_thread(
            self._running().pause_generation,
            mode=mode,
            clear_cache=clear_cache,
            wait_for_inflight_requests=wait_for_inflight_requests,
        )

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._running().resume_generation)

    async def is_paused(self) -> bool:
        return self._running().is_paused()

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        return await asyncio.to_thread(self._running().reset_prefix_cache, reset_running_requests)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await asyncio.to_thread(self._running().sleep, level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self._running().wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._running().is_sleeping()

    async def update_weights(self, weights: Weights) -> None:
        # On this thread, whose stream has the work that writes them.
        exported = _all_exported(weights)
        await asyncio.to_thread(self._running()._engine.update_weights, exported)

    async def update_weights_from_disk(self, model_path: str | os.PathLike[str]) -> None:
        await asyncio.to_thread(self._running().update_weights_from_disk, model_path)
