"""LoRA adapters. The names are vLLM's."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter, which is loaded when a request first uses it."""

    lora_name: str
    lora_int_id: int
    """Above 0. Another id or path under the same name replaces the adapter of that name."""
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT saved, or a hub name. It may be left out if the adapter is loaded."""
    base_model_name: str | None = None
    """Not used."""
    load_inplace: bool = False
    """Reads the path again."""

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise ValueError(f"lora_int_id is {self.lora_int_id}, but must be above 0")


def lora_fields(lora: object) -> dict[str, object]:
    if lora is None:
        return {}
    if not isinstance(lora, LoRARequest):
        raise TypeError("lora_request must be a LoRARequest, or None for the base model")
    return {
        "lora_name": lora.lora_name,
        "lora_int_id": lora.lora_int_id,
        "lora_path": os.fspath(lora.lora_path),
        "load_inplace": lora.load_inplace,
    }
