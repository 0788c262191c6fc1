"""Tokenizers, processors and the models that read a prompt."""

import transformers as T
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from .sizes import WIDTH

PAD, EOS = 0, 1
VOCAB = 258  # pad, eos and the 256 bytes
CHAT = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
    "{% else %}{{ m.content[0].text }}{% endif %}{% endfor %}"
)
VISION = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8
)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3])
# Special tokens by the name that a processor or a config knows them by. Their ids follow the bytes.
QWEN_MARKS = dict(
    image_token="<|image_pad|>",
    video_token="<|video_pad|>",
    vision_start_token="<|vision_start|>",
    vision_end_token="<|vision_end|>",
)
GLM_MARKS = dict(
    image_token="<|image|>",
    image_start_token="<|image_start|>",
    image_end_token="<|image_end|>",
    grid_bos_token="<sop>",
    grid_eos_token="<eop>",
)
GLM_CHAT = (
    "{% for part in messages[0].content %}{% if part.type == 'image' %}<|image_start|><|image|><|image_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
)
# The last message alone: the upsampler's system message has thousands of bytes.
UPSAMPLER_CHAT = (
    "{% for part in messages[-1].content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
)
GLM_CODES = 64  # image tokens, which take the lowest ids of the vocabulary


def byte_level(marks=()):
    symbols = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *marks]
    core = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return core


def tokenizer(max_length=64):
    """One token per byte, then EOS, so an empty prompt still has a token."""
    core = byte_level()
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    return T.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_max_length=max_length, chat_template=CHAT
    )


def marked_tokenizer(marks, **extra):
    """One token per byte or mark, and no EOS: the pipeline's template ends the prompt."""
    return T.PreTrainedTokenizerFast(
        tokenizer_object=byte_level(marks.values()), pad_token="<pad>", extra_special_tokens=dict(marks), **extra
    )


def mark_ids(marks):
    return {f"{name}_id": VOCAB + i for i, name in enumerate(marks)}


def t5(config=T.T5Config, model=T.T5EncoderModel):
    return model(config(vocab_size=VOCAB, d_model=WIDTH, d_kv=16, d_ff=32, num_layers=1, num_heads=2))


def clip(model, width):
    return model(
        T.CLIPTextConfig(
            vocab_size=VOCAB,
            hidden_size=width,
            projection_dim=width,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=64,
            pad_token_id=PAD,
            bos_token_id=EOS,
            eos_token_id=EOS,
        )
    )


def llm(layers=2, **extra):
    """Config fields shared by the decoder-only text encoders."""
    return dict(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=2,
        pad_token_id=PAD,
        bos_token_id=EOS,
        eos_token_id=EOS,
        **extra,
    )


def qwen3(layers=2, model=T.Qwen3ForCausalLM):
    return model(T.Qwen3Config(**llm(layers, head_dim=16)))


def qwen_vl(marks=()):
    text = llm(rope_parameters=dict(MROPE)) | dict(vocab_size=VOCAB + len(marks))
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=WIDTH)
    return T.Qwen2_5_VLForConditionalGeneration(
        T.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **mark_ids(marks))
    )


def qwen_processor():
    """Shrinks a square image to four tokens."""
    return T.Qwen2VLProcessor(
        image_processor=T.Qwen2VLImageProcessor(size=dict(shortest_edge=28 * 28, longest_edge=64 * 64)),
        tokenizer=marked_tokenizer(QWEN_MARKS),
        video_processor=T.Qwen2VLVideoProcessor(),
    )


def qwen3_vl_settings(layers, **extra):
    rope = dict(MROPE, mrope_interleaved=True, partial_rotary_factor=1.0)
    text = llm(layers, head_dim=16, rope_parameters=rope, **extra) | dict(vocab_size=VOCAB + len(QWEN_MARKS))
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=WIDTH)
    return dict(text_config=text, vision_config=dict(vision, num_position_embeddings=16), **mark_ids(QWEN_MARKS))


def qwen3_vl(layers=2, model=T.Qwen3VLForConditionalGeneration):
    settings = qwen3_vl_settings(layers, initializer_range=0.2 / layers**0.5)
    settings["vision_config"]["deepstack_visual_indexes"] = [0]
    return model(T.Qwen3VLConfig(**settings))


def prompt_upsampler():
    """FLUX.3's language model. At the default initializer_range it would write the same whatever the prompt."""
    settings = qwen3_vl_settings(1, layer_types=["full_attention"], initializer_range=0.3)
    model = T.Qwen3_5ForConditionalGeneration(T.Qwen3_5Config(**settings))
    # Printable characters only: the pipeline refuses an empty caption.
    model.generation_config.suppress_tokens = [PAD, EOS, *range(96, VOCAB + len(QWEN_MARKS))]
    return model


def qwen3_vl_processor(chat_template=CHAT):
    """One token per 32 pixels of an image."""
    size = dict(shortest_edge=32 * 32, longest_edge=2048 * 2048)
    return T.Qwen3VLProcessor(
        image_processor=T.Qwen2VLImageProcessor(size=size, patch_size=16),
        tokenizer=marked_tokenizer(QWEN_MARKS),
        video_processor=T.Qwen3VLVideoProcessor(),
        chat_template=chat_template,
    )


def mistral3(model, layers=2):
    return model(
        T.Mistral3Config(
            text_config=llm(layers, head_dim=16, model_type="mistral"), vision_config=dict(VISION, model_type="pixtral")
        )
    )


def glm_prior():
    """GLM-Image's autoregressive stage. Its head has no end token, which random weights would emit too early."""
    ids = mark_ids(GLM_MARKS)
    text = llm(1, rope_parameters=dict(MROPE), vision_vocab_size=GLM_CODES) | dict(
        vocab_size=VOCAB + len(GLM_MARKS),
        eos_token_id=ids["image_end_token_id"],
        initializer_range=0.3,  # at the default, tokens are sampled almost uniformly whatever the prompt
    )
    return T.GlmImageForConditionalGeneration(
        T.GlmImageConfig(
            text_config=text,
            vision_config=dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, image_size=64),
            vq_config=dict(embed_dim=8, num_embeddings=GLM_CODES, latent_channels=16),
            **{name: value for name, value in ids.items() if name.startswith("image")},
        )
    )


def glm_processor():
    """One token per 32 pixels, as the pipeline expects of an image that it does not resize."""
    size = dict(shortest_edge=32 * 32, longest_edge=2048 * 2048)
    return T.GlmImageProcessor(
        image_processor=T.GlmImageImageProcessor(size=size, patch_size=16, temporal_patch_size=1, merge_size=1),
        tokenizer=marked_tokenizer(GLM_MARKS, bos_token=GLM_MARKS["image_start_token"], padding_side="left"),
        chat_template=GLM_CHAT,
    )
