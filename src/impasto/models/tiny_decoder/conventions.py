"""What a tiny decoder's tensors cannot tell. As in their makers' programs, it follows from the file's name."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Convention:
    """How the decoders whose file names match `pattern` were trained."""

    pattern: str
    normalized: bool = True  # it takes the denoiser's latents. Otherwise it takes the VAE's
    negative_slope: float = 0  # of its activation
    trims_even: bool = True  # False if an even number of latent frames gives all of its frames
    # Tells its VAE from others of the same shape: the first of its latents_mean, or else its scaling_factor.
    vae_constant: float | None = None


# The first match wins.
CONVENTIONS = (
    Convention("lighttaehy", negative_slope=0.2),
    Convention("lighttaew2_1", normalized=False, vae_constant=-0.7571),
    Convention("lighttae", normalized=False),
    Convention("taecvx", normalized=False, trims_even=False, vae_constant=1.15258426),
    Convention("taew2_1", vae_constant=-0.7571),
    Convention("taehv(?!1)", vae_constant=0.476986),
    Convention("taef1", vae_constant=0.3611),
    Convention("taesd3", vae_constant=1.5305),
    Convention("taesdxl", vae_constant=0.13025),
    Convention("taesd(?![a-z])", vae_constant=0.18215),
    Convention(""),
)


def convention_of(name: str) -> Convention:
    return next(each for each in CONVENTIONS if re.search(each.pattern, name, re.IGNORECASE))
