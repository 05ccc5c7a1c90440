"""Converts SmolLM2 from its publisher's files to the GGUF format that llama.cpp loads.

`make natives` runs this as `convert.py FOLDER OUTPUT`. llama.cpp's own converter is not in its
conda package, and needs PyTorch.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.utility import SafetensorsLocal


def add_architecture(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, folder):
    vocabulary = gguf.BpeVocab(folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    tokens, _, kinds = map(list, zip(*vocabulary.all_tokens(), strict=True))
    for token in added:
        kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model(vocabulary.tokenizer_model)
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer, folder, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with SafetensorsLocal(folder / "model.safetensors") as tensors:
        for source_name, tensor in tensors.items():
            kind, name = names.get_type_and_name(source_name, try_suffixes=[".weight"])
            values = gguf.dequantize(tensor.mmap_bytes(), Type[tensor.dtype]).reshape(tensor.shape)
            if kind in (gguf.MODEL_TENSOR.ATTN_Q, gguf.MODEL_TENSOR.ATTN_K):
                values = values[rotary_order(len(values), head_size)]
            stored = Type.Q8_0 if values.ndim == 2 else Type.F32
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)


def rotary_order(rows, head_size):
    """The source pairs a head's first half with its second. llama.cpp pairs adjacent rows."""
    half = head_size // 2
    head = np.column_stack([np.arange(half), np.arange(half, head_size)]).ravel()
    return np.concatenate([start + head for start in range(0, rows, head_size)])


def convert(folder, output):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(output, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
