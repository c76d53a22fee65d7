"""The text models inside multimodal checkpoints."""

CONFIGS = {}
EDITS = {}
SHAPES = {}
LOGITS = {}
