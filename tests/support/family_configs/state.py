"""The families with a recurrent state."""

CONFIGS = {}
EDITS = {}
SHAPES = {}
LOGITS = {}
