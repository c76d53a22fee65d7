"""Adapters on every family that `peft` runs."""

import pytest

from tests.runtime.test_lora import check_against_peft
from tests.support import family_configs, plain_models
from tests.support.families import CONFIGS, ENCODER_DECODERS, write_family
from tests.support.loras import base_model, save_with_peft

OWN_ORACLES = {*family_configs.LOGITS, *plain_models.BY_MODEL_TYPE}
# As docs/lora.md lists them.
NOT_ADAPTED = ("lm_head", "experts", "shared_expert.", "shared_expert_gate", "router", "kv_b_proj")
NOT_ADAPTED += ("indexer", "per_layer", "latent_proj", "vision", "visual", "audio", "projector")
NOT_ADAPTED += ("mixer.out_proj",)  # `peft` refuses it in Mamba's layers.


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "family", [name for name in CONFIGS if CONFIGS[name]["model_type"] not in OWN_ORACLES]
)
def test_each_family(tmp_path, family):
    model = write_family(tmp_path / "model", family)
    targets = [
        name
        for name, module in base_model(model).named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and not any(part in name.replace("shared_experts", "") for part in NOT_ADAPTED)
    ]
    adapter = save_with_peft(tmp_path / "a", model, target_modules=targets)
    check_against_peft(model, adapter, echo=family not in ENCODER_DECODERS)
