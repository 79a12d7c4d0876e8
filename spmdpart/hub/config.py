"""A `config.json` as the config classes of `transformers` understand it."""

from typing import Any

Settings = dict[str, Any]

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")

# What each class gives a key that the file leaves out, where its program has no such default.
DEFAULTS: dict[str, Settings] = {
    "llama": dict(zip(SIZES, (32000, 4096, 11008, 32, 32)), rms_norm_eps=1e-6),
    "mixtral": dict(
        zip(SIZES, (32000, 4096, 14336, 32, 32)),
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        num_local_experts=8,
        num_experts_per_tok=2,
    ),
    "qwen3_moe": dict(
        zip(SIZES, (151936, 2048, 6144, 24, 32)),
        rms_norm_eps=1e-6,
        num_key_value_heads=4,
        num_local_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        use_sliding_window=False,
        sliding_window=4096,
    ),
    "olmoe": dict(
        zip(SIZES, (50304, 2048, 2048, 16, 16)),
        rms_norm_eps=1e-5,
        num_local_experts=64,
        num_experts_per_tok=8,
        router_aux_loss_coef=0.01,
        pad_token_id=1,
    ),
    "granitemoe": dict(
        zip(SIZES, (32000, 4096, 11008, 32, 32)), rms_norm_eps=1e-6, num_local_experts=8, num_experts_per_tok=2
    ),
}

# Keys that the decoder library reads, but that mean nothing to this family's model.
IGNORED = {
    "llama": ("sliding_window",),
    "mixtral": ("use_sliding_window", "max_window_layers", "attention_bias"),
    "qwen3_moe": ("max_window_layers",),
    "olmoe": ("sliding_window",),
    "granitemoe": ("sliding_window",),
}


def interpreted(written: Settings) -> Settings:
    """A null stays, and so hides a default."""
    family = str(written.get("model_type"))
    settings = {key: value for key, value in written.items() if key not in IGNORED.get(family, ())}
    if settings.get("rope_scaling"):  # the older name replaces the newer one whole
        settings["rope_parameters"] = settings["rope_scaling"]
    if "num_experts" in settings:
        settings.setdefault("num_local_experts", settings["num_experts"])
    return DEFAULTS.get(family, {}) | settings
