"""A Llama model as a GGUF file for llama.cpp. It has no tokenizer, since the race deals in token ids."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilework.cli.hf.checkpoint import Checkpoint
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented

FORMATS = {"f32": "F32", "bf16": "BF16", "f16": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def converted(checkpoint: Checkpoint, format: str) -> Path:
    if (kind := checkpoint.config.get("model_type")) != "llama":
        raise Unimplemented(f"bench writes GGUF files for llama, not for {kind}")
    return checkpoint.derived(f"{format}.gguf", partial(_write, checkpoint, format))


def _write(checkpoint: Checkpoint, format: str, path: Path) -> None:
    import gguf

    model = checkpoint.load()
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    _describe(writer, config)
    writer.add_tensor("rope_freqs.weight", _slowdowns(config, model.model.rotary_emb))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied head is left out, as llama.cpp expects
        array = parameter.numpy()
        if ".q_proj." in name or ".k_proj." in name:
            array = _paired(array, config.head_dim)
        # Every matrix has the format, as is fastest. llama.cpp's own tool would leave the head wider.
        kind = gguf.GGMLQuantizationType[format if array.ndim == 2 else "F32"]
        if array.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = gguf.GGMLQuantizationType.F16
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(theirs, gguf.quantize(array, kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _slowdowns(config: Any, rotary: Any) -> Array:
    """How much slower each pair turns than in plain RoPE, as in Llama 3."""
    plain = config.rope_parameters["rope_theta"] ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    return np.asarray(plain / rotary.inv_freq.numpy(), np.float32)


def _paired(rows: Array, depth: int) -> Array:
    """transformers rotates a head's two halves into each other, and llama.cpp rotates neighbours."""
    return rows.reshape(-1, 2, depth // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
