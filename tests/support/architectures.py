"""Tiny random models of transformers, and what they give on each example alone."""

import re
from unittest import mock

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tests.adapters.samples import VOCAB

# For each size, the settings that get it, under any of the names that configs use.
_SIZES = {
    r"hidden_size|d_model|n_embd|word_embed_proj_dim": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size": 24,
    r"num_(hidden_)?layers|n_layers?|decoder_layers": 4,
    r"num_(attention_|key_value_)?heads|n_heads?|decoder_attention_heads|linear_num_\w+_heads": 4,
    r"(\w+_)?head_dim|(q|kv)_lora_rank|(mamba_d_state|(ssm_)?state_size)|mamba_d_head|(mamba_)?chunk_size": 8,
    r"mamba_n(um)?_heads": 8,
    r"(num|n)_(local_|routed_)?experts|rotary_dim": 4,
    r"num_experts_per_tok(en)?|index_n_heads": 2,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
    r"vocab_size\w*": VOCAB,
    r"max_position_embeddings|n_positions|max_seq_len": 96,
    r"sliding_window|attention_chunk_size": 10,
    r"index_topk": 48,
    r"(pad|bos|eos)_token_id": 0,
}


def tiny(kind, attention="eager", **own):
    """In training mode, without dropout, and with weights large enough that a wrong input shows."""
    settings = {}
    for name, value in AutoConfig.for_model(kind).to_dict().items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if size is not None and isinstance(value, int):
            settings[name] = size
        elif isinstance(value, float) and re.search("drop|jitter", name):
            settings[name] = 0.0
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.2
    config = AutoConfig.for_model(kind, **settings | own)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config, attn_implementation=attention).num_parameters() > 10**7:
            raise MemoryError(f"{kind} has sizes under other names")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32).train()


def tiny_with_images(family, processor, attention="sdpa", layers=2):
    """A vision-language model that suits `tests.support.images.processor`."""
    ids = processor.tokenizer.convert_tokens_to_ids
    text = {"vocab_size": len(processor.tokenizer), "hidden_size": 32, "intermediate_size": 24, "pad_token_id": None}
    text |= {"num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "smolvlm":
        options = {"image_token_id": ids("<image>"), "scale_factor": 4, "pad_token_id": None}
        config = transformers.Idefics3Config(
            text_config=text, vision_config=tower | {"image_size": 128, "patch_size": 16}, **options
        )
    elif family == "gemma3":
        text |= {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
        options = {"image_token_index": ids("<image_soft_token>"), "mm_tokens_per_image": 9}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=tower | {"image_size": 32, "patch_size": 5}, **options
        )
    elif family == "llava":
        options = {"image_token_index": ids("<image>"), "vision_feature_layer": -1}
        tower |= {"image_size": 32, "patch_size": 8}
        config = transformers.LlavaConfig(text_config=text, vision_config=tower, **options)
    else:
        text |= {
            "head_dim": 16,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e2},
        }
        tower = {"depth": 2, "num_heads": 2, "patch_size": 14, "intermediate_size": 16} | {
            "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
            "qwen2_5_vl": {"hidden_size": 16, "out_hidden_size": 32, "fullatt_block_indexes": [1]},
            "qwen3_vl": {"hidden_size": 16, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
        }[family]
        options = {"image_token_id": ids("<|image_pad|>"), "vision_start_token_id": ids("<|vision_start|>")}
        options["video_token_id"] = ids("<|video_pad|>")
        config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():  # or the pixels would not count
            parameter.data.normal_(std=0.2)
    return model.train()


def tiny_with_audio(family, processor, layers=2):
    """A model that suits `tests.support.clips.audio_processor`."""
    size = len(processor.tokenizer)
    text = {"vocab_size": size, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": layers}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    if family == "qwen2_audio":
        tower = {"num_mel_bins": 16, "d_model": 16, "encoder_ffn_dim": 16, "encoder_layers": 1}
        tower |= {"encoder_attention_heads": 2, "max_source_positions": 100, "initializer_range": 0.2}
        config = transformers.Qwen2AudioConfig(
            audio_config=tower, text_config=text, audio_token_index=processor.audio_token_id
        )
        return transformers.Qwen2AudioForConditionalGeneration(config).train()
    text |= {"head_dim": 16, "vocab_size_per_layer_input": size, "hidden_size_per_layer_input": 4, "laurel_rank": 4}
    text |= {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]}
    tower = {"input_feat_size": 32, "hidden_size": 16, "conf_num_attention_heads": 2, "conf_num_hidden_layers": 1}
    tower |= {"sscp_conv_channel_size": (4, 4), "vocab_offset": size - 3, "vocab_size": 3}
    config = transformers.Gemma3nConfig(
        text_config=text,
        audio_config=tower,
        vision_config={"hidden_size": 16, "vocab_offset": size - 6, "vocab_size": 3},
        audio_soft_tokens_per_image=processor.audio_seq_length,
        audio_token_id=processor.audio_token_id,
        image_token_id=processor.image_token_id,
        initializer_range=0.2,
    )
    build = transformers.AutoModel.from_config
    with mock.patch.object(  # its vision tower needs timm, and no image reaches it
        transformers.AutoModel,
        "from_config",
        lambda own: torch.nn.Identity() if own is config.vision_config else build(own),
    ):
        return transformers.Gemma3nForConditionalGeneration(config).train()


def outcome(model, loss):
    """A loss and its gradients, which are then cleared."""
    loss.backward()
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    return loss.detach(), torch.cat([part.flatten() for part in parts])


def assert_same(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm(), (ours, theirs)
