from tests.support.family_configs import dense, experts, latent, state, wrappers

_MODULES = (dense, wrappers, experts, state, latent)
CONFIGS, EDITS, SHAPES, LOGITS = (
    {key: value for module in _MODULES for key, value in getattr(module, table).items()}
    for table in ("CONFIGS", "EDITS", "SHAPES", "LOGITS")
)
