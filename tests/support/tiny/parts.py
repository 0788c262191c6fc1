"""Autoencoders and schedulers that several families use."""

import diffusers as D
import torch


def image_vae(model=D.AutoencoderKL, channels=(8,) * 4, latent_channels=4, **extra):
    """Build an image VAE. Each level after the first halves the image, so the default gives one eighth."""
    return model(
        down_block_types=["DownEncoderBlock2D"] * len(channels),
        up_block_types=["UpDecoderBlock2D"] * len(channels),
        block_out_channels=list(channels),
        layers_per_block=1,
        latent_channels=latent_channels,
        norm_num_groups=2,
        **extra,
    )


def causal_vae(model, **changes):
    settings = dict(
        base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    return model(**settings | changes)


def flux_vae(**extra):
    return image_vae(scaling_factor=1.0, shift_factor=0.0, **extra)


def flow(**extra):
    return D.FlowMatchEulerDiscreteScheduler(**extra)


def without_zeros(model):
    """Randomize weights that start at zero, since zero gates would make every block an identity."""
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return model


def attentive(model):
    """Sharpens attention and raises its share, where the prompt would otherwise hardly change the output."""
    for name, weight in without_zeros(model).named_parameters():
        if name.endswith(("norm_q.weight", "to_v.weight", "add_v_proj.weight", "to_out.0.weight")):
            weight.data *= 3
    return model
