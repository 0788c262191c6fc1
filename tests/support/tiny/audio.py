"""Audio families."""

import diffusers as D

from .sizes import DEPTH, HEADS, WIDTH
from .text import t5, tokenizer


def stable_audio(scheduler=D.EDMDPMSolverMultistepScheduler):
    dit = D.StableAudioDiTModel(
        sample_size=64,
        in_channels=4,
        out_channels=4,
        num_layers=DEPTH,
        num_key_value_attention_heads=2,
        cross_attention_dim=WIDTH,
        cross_attention_input_dim=WIDTH,
        global_states_input_dim=2 * WIDTH,
        time_proj_dim=16,
        **HEADS,
    )
    vae = D.AutoencoderOobleck(
        encoder_hidden_size=8,
        downsampling_ratios=[8, 16],
        channel_multiples=[1, 2],
        decoder_channels=4,
        decoder_input_channels=4,
        sampling_rate=8000,
    )
    projection = D.StableAudioProjectionModel(text_encoder_dim=WIDTH, conditioning_dim=WIDTH, min_value=0, max_value=8)
    return D.StableAudioPipeline(
        vae=vae,
        text_encoder=t5(),
        projection_model=projection,
        tokenizer=tokenizer(),
        transformer=dit,
        scheduler=scheduler(prediction_type="v_prediction", sigma_data=1.0, sigma_schedule="exponential"),
    )
