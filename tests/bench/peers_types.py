"""The weights that llama.cpp's quantiser gives SmolLM2, in its types of about our int4's size."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf

from tests.bench.peers import find_program
from tests.bench.peers_files import Array, read_config, real_gguf, tensors_of

# Rows of 576 do not suit its K types, and left to itself it gives the embedding 8.5 bits. So none
# of its usual mixes has 5 bits a weight or less; the first here shows one that has more.
TYPES = (
    "Q4_0",
    "--pure Q4_0",
    "--pure Q4_1",
    "--pure IQ4_NL",
    "--token-embedding-type q5_1 Q4_0",
    "--token-embedding-type q5_1 IQ4_NL",
    "--token-embedding-type q5_1 IQ4_XS",
    "--token-embedding-type q5_1 Q3_K_M",
)


def quantized_by_llama_cpp(
    peer: Path, checkpoint: Path
) -> Iterator[tuple[str, float, dict[str, Array]]]:
    """Each type's name, its bits a weight, and its matrices under the checkpoint's names."""
    config = read_config(checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        source, target = real_gguf(Path(scratch, "f16.gguf"), checkpoint), Path(scratch, "q.gguf")
        for name in TYPES:
            *flags, kind = name.split()
            words = [str(find_program(peer, "llama-quantize")), *flags, str(source), str(target)]
            subprocess.run([*words, kind], capture_output=True, check=True)
            stored = {tensor.name: tensor for tensor in gguf.GGUFReader(target).tensors}
            matrices, size = {}, 0
            for theirs, ours, shape in tensors_of(config):
                if len(shape) == 1:
                    continue
                tensor = stored[f"{theirs}.weight"]
                values = gguf.dequantize(tensor.data, tensor.tensor_type)
                if theirs.endswith(("attn_q", "attn_k")):  # The inverse of `pair_rotary_rows`.
                    values = values.reshape(-1, config["head_dim"] // 2, 2, shape[1]).swapaxes(1, 2)
                matrices[f"model.{ours}.weight"] = values.reshape(shape)
                size += tensor.n_bytes
            yield name, 8 * size / sum(matrix.size for matrix in matrices.values()), matrices
