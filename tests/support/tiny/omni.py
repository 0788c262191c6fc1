"""A Qwen3-Omni checkpoint with random weights, in the real one's layout."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CODES = 64
SPEAKERS = {"chelsie": CODES + 10, "ethan": CODES + 11}

_MARKS = {
    "image_token": "<|image_pad|>",
    "audio_token": "<|audio_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}


def build(folder):
    torch.manual_seed(0)
    processor = _processor()
    model = transformers.Qwen3OmniMoeForConditionalGeneration(_config(processor.tokenizer))
    # With the library's small initial weights, outputs hardly depend on inputs and the waveform is silent.
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            fan_in = weight.shape[-1] if "experts" in name else weight[0].numel()
            gain = 0.6 if name.startswith("code2wav.decoder") else 1.5 if "q_proj" in name else 1.0
            weight.data.normal_(std=1.0 if "embed_tokens" in name or "embedding" in name else gain * fan_in**-0.5)
        elif name.endswith(("scale", "gamma")):
            weight.data.fill_(0.5)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.data.fill_(1.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def tokenizer():
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(["system", "user", "assistant"])
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|pad|>", "<tts_bos>", "<tts_eos>", "<tts_pad>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|pad|>", extra_special_tokens=_MARKS
    )


def _processor():
    return transformers.Qwen3OmniMoeProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 32**2, "longest_edge": 128**2}),
        transformers.Qwen2VLVideoProcessor(patch_size=16),
        transformers.WhisperFeatureExtractor(feature_size=16),
        tokenizer(),
        chat_template=_TEMPLATE,
    )


def _config(tokenizer):
    token = tokenizer.convert_tokens_to_ids
    media = {f"{kind}_token_id": token(f"<|{kind}_pad|>") for kind in ("audio", "image", "video")}
    media |= {f"{kind}_start_token_id": token(f"<|{kind}_start|>") for kind in ("audio", "vision")}
    media |= {"position_id_per_seconds": 13}

    def text(**more):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        return _LAYERS | _EXPERTS | {"head_dim": 16, "num_hidden_layers": 2, "rope_parameters": rope} | more

    hearing = {"num_mel_bins": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    hearing |= {"d_model": 16, "output_dim": 32, "downsample_hidden_size": 8}
    sight = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    sight |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    specials = ("eos_token", "nothink", "think_bos", "think_eos", "pad", "bos")
    return transformers.Qwen3OmniMoeConfig(
        thinker_config=media
        | {"audio_config": hearing, "vision_config": sight, "text_config": text(vocab_size=len(tokenizer))},
        talker_config=media
        | {f"codec_{name}_id": CODES + index for index, name in enumerate(specials)}
        | {
            "text_config": text(vocab_size=CODES + 1024, shared_expert_intermediate_size=16),
            "code_predictor_config": _LAYERS
            | {"head_dim": 16, "num_hidden_layers": 1, "vocab_size": CODES, "num_code_groups": 4},
            "num_code_groups": 4,
            "thinker_hidden_size": 32,
            "accept_hidden_layer": 1,
            "spatial_merge_size": 2,
            "speaker_id": SPEAKERS,
        },
        code2wav_config=_LAYERS
        | {
            "num_hidden_layers": 2,
            "codebook_size": CODES,
            "num_quantizers": 4,
            "decoder_dim": 64,
            "sliding_window": 20,
        },
        **{f"{role}_token_id": token(role) for role in ("system", "user", "assistant")},
        **{f"im_{edge}_token_id": token(f"<|im_{edge}|>") for edge in ("start", "end")},
        **{f"tts_{mark}_token_id": token(f"<tts_{mark}>") for mark in ("bos", "eos", "pad")},
    )
