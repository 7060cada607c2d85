"""Converts SmolLM2 into a GGUF file, with its matrices quantised to 8 bits."""

import json
from pathlib import Path

import gguf
import numpy as np

from support.needs import need_download

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_Q8 = gguf.GGMLQuantizationType.Q8_0
LAYERS, WIDTH, VOCABULARY = 30, 576, 49152


def _json(file):
    return json.loads(Path(need_download(_REPOSITORY, file)).read_bytes())


def _weights():
    """Yield each tensor's name and values. A bfloat16 is the upper half of a float32."""
    raw = np.memmap(need_download(_REPOSITORY, "model.safetensors"), np.uint8, "r")
    start = 8 + int(raw[:8].view("<u8")[0])
    for name, entry in json.loads(raw[8:start].tobytes()).items():
        if name != "__metadata__":
            halves = raw[start:][slice(*entry["data_offsets"])].view("<u2")
            yield name, (np.array(halves, np.uint32) << 16).view("f").reshape(entry["shape"])


def _add_tokenizer(writer, config):
    tokenizer = _json("tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    controls = {added["id"] for added in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([kinds[id in controls] for id in range(len(ids))])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_json("tokenizer_config.json")["chat_template"])


def write(path):
    config, writer = _json("config.json"), gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in _weights():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp's RoPE turns neighbouring rows.
            values = values.reshape(count, 2, -1, WIDTH).swapaxes(1, 2).reshape(values.shape)
        name = names.get_name(name, try_suffixes=[".weight"])
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, _Q8), raw_dtype=_Q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
