"""What can be attached to a tiny pipeline: ControlNets, IP-Adapters and textual inversions, as their makers save them.

from tiny import controls

pipe = D.StableDiffusionControlNetPipeline.from_pretrained(folder("sd"), controlnet=controls.controlnet("sd"))
controls.load_ip_adapter(pipe, controls.save_ip_adapter("sd", tmp_path))
pipe.load_textual_inversion(str(controls.save_inversion(tmp_path / "toy.safetensors")))
"""

import diffusers as D
import torch
import transformers as T
from PIL import Image
from safetensors.torch import save_file

from . import images
from .parts import without_zeros
from .sizes import DEPTH, HEADS, WIDTH
from .text import VISION

EDGES = Image.radial_gradient("L").resize((64, 64)).convert("RGB")
TOKEN = "<toy>"
IMAGE_WIDTH = 24  # of the image encoder's embedding

# The text-to-image pipeline of each family that has a ControlNet, and its argument for the control image.
PIPELINES = {
    "sd": (D.StableDiffusionControlNetPipeline, "image"),
    "sdxl": (D.StableDiffusionXLControlNetPipeline, "image"),
    "flux": (D.FluxControlNetPipeline, "control_image"),
    "sd3": (D.StableDiffusion3ControlNetPipeline, "control_image"),
    "qwenimage": (D.QwenImageControlNetPipeline, "control_image"),
    "zimage": (D.ZImageControlNetPipeline, "control_image"),
}


def controlnet(family, seed=1, union=False):
    """Build a ControlNet for a tiny family. Its output layers are not zero, so it changes the image."""
    torch.manual_seed(seed)
    if family in ("sd", "sdxl"):
        unet = (images.stable_diffusion if family == "sd" else images.sdxl)().unet
        net = D.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4, 4, 4))
        if union:
            net = D.ControlNetUnionModel.from_config(net.config, num_trans_channel=16, num_proj_channel=16)
    elif family == "flux":
        sizes = dict(in_channels=16, joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH, axes_dims_rope=(4, 6, 6))
        modes = 4 if union else None
        net = D.FluxControlNetModel(num_layers=2, num_single_layers=1, num_mode=modes, **sizes, **HEADS)
    elif family == "sd3":
        widths = dict(joint_attention_dim=WIDTH, caption_projection_dim=WIDTH, pooled_projection_dim=WIDTH)
        sizes = dict(sample_size=8, in_channels=4, out_channels=4, pos_embed_max_size=32)
        net = D.SD3ControlNetModel(num_layers=2, **widths, **sizes, **HEADS)
    elif family == "qwenimage":
        sizes = dict(in_channels=16, out_channels=4, joint_attention_dim=WIDTH, axes_dims_rope=(4, 6, 6))
        net = D.QwenImageControlNetModel(num_layers=2, **sizes, **HEADS)
    else:
        sizes = dict(control_in_dim=4, dim=WIDTH, n_refiner_layers=1, n_heads=2, n_kv_heads=2)
        net = D.ZImageControlNetModel(control_layers_places=[0, 2], **sizes)
    for name, weight in without_zeros(net).named_parameters():  # or the control image would hardly show
        if name.startswith(("controlnet_cond_embedding", "controlnet_blocks")) and name.endswith("weight"):
            weight.data *= 4
    return net.eval()


def save_controlnet(family, folder, seed=1, union=False):
    controlnet(family, seed, union).save_pretrained(folder)
    return folder


def save_ip_adapter(family, folder, seed=1, name="ip-adapter.safetensors"):
    """Write an IP-Adapter for "sd", "sdxl" or "flux", with `image_encoder/` beside it, and return its file."""
    torch.manual_seed(0)
    encoder = T.CLIPVisionModelWithProjection(T.CLIPVisionConfig(projection_dim=IMAGE_WIDTH, **VISION))
    encoder.save_pretrained(folder / "image_encoder")
    torch.manual_seed(seed)
    width = 2 * WIDTH if family == "sdxl" else WIDTH
    prefix = "ip_adapter_proj_model" if family == "flux" else "image_proj"
    projection = {"proj": torch.nn.Linear(IMAGE_WIDTH, 4 * width), "norm": torch.nn.LayerNorm(width)}
    layers = {f"{prefix}.{key}": layer for key, layer in projection.items()}
    if family == "flux":  # XLabs' names
        paths = (f"double_blocks.{i}.processor.ip_adapter_double_stream_{x}_proj" for i in range(DEPTH) for x in "kv")
        layers |= {path: torch.nn.Linear(width, WIDTH) for path in paths}
    else:  # numbered over all attention layers, of which every second one reads the prompt
        unet = (images.stable_diffusion if family == "sd" else images.sdxl)().unet
        for i, path in list(enumerate(unet.attn_processors))[1::2]:
            inner = unet.get_submodule(path.removesuffix(".processor")).inner_dim
            layers |= {f"ip_adapter.{i}.to_{x}_ip": torch.nn.Linear(width, inner, bias=False) for x in "kv"}
    tensors = {f"{path}.{key}": value for path, layer in layers.items() for key, value in layer.state_dict().items()}
    if name.endswith(".safetensors"):
        save_file(tensors, folder / name)
    else:
        parts = {"image_proj": {}, "ip_adapter": {}}
        for key, value in tensors.items():
            parts[key.partition(".")[0]][key.partition(".")[2]] = value
        torch.save(parts, folder / name)
    return folder / name


def load_ip_adapter(pipe, *files):
    """Load files from `save_ip_adapter` with the pipeline's own loader, and return the pipeline."""
    folders, names = [str(file.parent) for file in files], [file.name for file in files]
    if hasattr(pipe, "unet"):
        pipe.load_ip_adapter(folders, subfolder="", weight_name=names)
    else:
        encoder = dict(image_encoder_pretrained_model_name_or_path=f"{folders[0]}/image_encoder")
        pipe.load_ip_adapter(folders, weight_name=names, image_encoder_dtype=pipe.dtype, **encoder)
    return pipe


def save_inversion(file, form="diffusers", token=TOKEN, vectors=2, seed=1):
    """Write a textual inversion, and return its file. `form` is "diffusers", "a1111" or "sdxl"."""
    torch.manual_seed(seed)
    embedding = torch.randn(vectors, WIDTH)
    if form == "sdxl":
        content = {"clip_l": embedding, "clip_g": torch.randn(vectors, WIDTH)}
    elif form == "a1111" and file.suffix == ".safetensors":
        content = {"emb_params": embedding}
    elif form == "a1111":
        content = {"string_to_token": {"*": 265}, "string_to_param": {"*": embedding}, "name": token, "step": 100}
    else:
        content = {token: embedding}
    (save_file if file.suffix == ".safetensors" else torch.save)(content, file)
    return file
