"""Tiny random GPT-2 and Llama models in folders, and their logits in plain NumPy."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

VOCAB, END, CONTEXT = 257, 256, 150
COMMON = {"vocab_size": VOCAB, "bos_token_id": END, "eos_token_id": END}
GPT2 = COMMON | {"model_type": "gpt2", "n_positions": CONTEXT, "n_embd": 24, "n_layer": 2}
GPT2 |= {"n_head": 3}
LLAMA = COMMON | {"model_type": "llama", "max_position_embeddings": CONTEXT, "hidden_size": 24}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA |= {"intermediate_size": 40, "rope_theta": 500, "tie_word_embeddings": True}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# Every option that changes the arithmetic.
ODD_LLAMA = LLAMA | {"head_dim": 10, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}
ODD_LLAMA |= {"tie_word_embeddings": False, "rope_scaling": LLAMA3_ROPE, "num_hidden_layers": 1}


def _shapes(config):
    """Each layer's name, the shape of its weight, and the length of its bias if it has one."""
    if config["model_type"] == "gpt2":
        dim, hidden = config["n_embd"], config.get("n_inner", 4 * config["n_embd"])
        yield from [("wte", (VOCAB, dim), 0), ("wpe", (config["n_positions"], dim), 0)]
        yield "ln_f", (dim,), dim
        block = {"ln_1": (dim,), "attn.c_attn": (dim, 3 * dim), "attn.c_proj": (dim, dim)}
        block |= {"ln_2": (dim,), "mlp.c_fc": (dim, hidden), "mlp.c_proj": (hidden, dim)}
        for n in range(config["n_layer"]):
            yield from [(f"h.{n}.{name}", shape, shape[-1]) for name, shape in block.items()]
        return
    dim, hidden = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", dim // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    yield from [("embed_tokens", (VOCAB, dim), 0), ("norm", (dim,), 0)]
    attention = {"q": (queries, dim), "k": (keys, dim), "v": (keys, dim), "o": (dim, queries)}
    mlp = {"gate": (hidden, dim), "up": (hidden, dim), "down": (dim, hidden)}
    for n in range(config["num_hidden_layers"]):
        yield from [(f"layers.{n}.{x}_layernorm", (dim,), 0) for x in ("input", "post_attention")]
        for part, block, flag in (("self_attn", attention, "attention"), ("mlp", mlp, "mlp")):
            for name, shape in block.items():
                yield f"layers.{n}.{part}.{name}_proj", shape, shape[0] * (f"{flag}_bias" in config)


def _tokenizer():
    """A token for each byte, under GPT-2's printable name for it, and one to end a text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    names = map(chr, printable + list(range(256, 512 - len(printable))))
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    end = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": {"max_length": 16, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": END, "content": "<end>", "special": True, **end}],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": {x: n for n, x in enumerate(names)}, "merges": []},
    }


def write(folder, config, dtype="float32", prefix="", shards=1):
    """Make a model in a new folder, and return its weights in f64."""
    random, weights = np.random.default_rng(0), {}
    for name, shape, bias in _shapes(config):
        weights[f"{name}.weight"] = random.normal(len(shape) == 1, 0.3, shape)
        weights |= {f"{name}.bias": random.normal(0, 0.3, bias)} if bias else {}
    if not config.get("tie_word_embeddings", True):
        weights["lm_head.weight"] = random.normal(0, 0.3, next(iter(weights.values())).shape)
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    weights = {name: array.astype(kind) for name, array in weights.items()}
    stored = [(prefix * ("lm_head" not in name) + name, array) for name, array in weights.items()]
    folder.mkdir()
    if shards == 1:
        save_file(dict(stored), folder / "model.safetensors")
    else:
        for n in range(shards):
            save_file(dict(stored[n::shards]), folder / f"{n}.safetensors")
        places = {name: f"{n % shards}.safetensors" for n, (name, _) in enumerate(stored)}
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    return {name: array.astype(np.float64) for name, array in weights.items()}


def _attention(q, k, v):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[-1])
    weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
    return np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v).reshape(
        len(q), -1
    )


def _gpt2(config, w, tokens):
    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for n in range(config["n_layer"]):
        qkv = linear(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x))
        q, k, v = qkv.reshape(len(x), 3, config["n_head"], -1).swapaxes(0, 1)
        x = x + linear(f"h.{n}.attn.c_proj", _attention(q, k, v))
        y = linear(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x))
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + linear(f"h.{n}.mlp.c_proj", y)
    return norm("ln_f", x) @ w["wte.weight"].T


def _llama(config, w, tokens):
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    speeds = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    if rope := config.get("rope_scaling"):
        turns = rope["original_max_position_embeddings"] * speeds / (2 * np.pi)
        band = [rope["low_freq_factor"], rope["high_freq_factor"]]
        speeds *= np.interp(turns, band, [1 / rope["factor"], 1])

    def rotated(x):
        turn = np.exp(1j * np.arange(len(x))[:, None, None] * speeds)
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
        return np.concatenate([pairs.real, pairs.imag], -1)

    def norm(name, x):
        power = (x * x).mean(1, keepdims=True) + config.get("rms_norm_eps", 1e-6)
        return x / np.sqrt(power) * w[f"{name}.weight"]

    def linear(name, x):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    x = w["embed_tokens.weight"][tokens]
    for layer in (f"layers.{n}" for n in range(config["num_hidden_layers"])):
        y = norm(f"{layer}.input_layernorm", x)
        q, k, v = (linear(f"{layer}.self_attn.{n}", y).reshape(len(x), -1, size) for n in "qkv")
        x = x + linear(f"{layer}.self_attn.o", _attention(rotated(q), rotated(k), v))
        y = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = linear(f"{layer}.mlp.gate", y), linear(f"{layer}.mlp.up", y)
        x = x + linear(f"{layer}.mlp.down", gate / (1 + np.exp(-gate)) * up)
    return norm("norm", x) @ w.get("lm_head.weight", w["embed_tokens.weight"]).T


def logits(config, weights, tokens):
    return (_gpt2 if config["model_type"] == "gpt2" else _llama)(config, weights, list(tokens))
