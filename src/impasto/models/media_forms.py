"""The forms in which pipelines want media, where their annotations do not tell. Most arguments need no row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Form:
    """What is special about one argument. Images and frames in a tensor run from 0 to 1, and samples from -1 to 1."""

    layout: str | None = None  # a tensor's axes, from Batch, Channels, Time, Height, Width and Samples
    is_list: bool = False  # even a single image or video goes in a list
    is_opaque: bool = False  # a tensor that no picture or sound can stand for, whatever its name says
    has_output_size: bool = False  # the pipeline does not bring it to the output's size, though it needs that
    on_vae: bool = False  # the pipeline encodes it as it is, so it needs the VAE's device and precision
    sample_rate: int | None = None  # where it is not the VAE's
    sets_length: bool = False  # the output is as long as this video or sound
    frame_step: int | None = None  # a video's length is a multiple of this, plus 1, where no config says so
    zipped_with: str | None = None  # the pipeline zips the two lists, and takes one item from each pair
    condition: str | None = None  # the dataclass of its items


_LTX2 = "diffusers.pipelines.ltx2"
_EASY_ANIMATE = Form("BCTHW", sets_length=True, frame_step=4)

# By the start of the pipeline's class name, and the argument.
FORMS = {
    ("AceStep", "reference_audio"): Form("CS"),
    ("AceStep", "src_audio"): Form("CS", sets_length=True),
    ("EasyAnimate", "control_camera_video"): Form(is_opaque=True),
    ("EasyAnimate", "control_video"): _EASY_ANIMATE,
    ("EasyAnimate", "mask_video"): _EASY_ANIMATE,
    ("EasyAnimate", "ref_image"): Form("BCTHW"),
    ("EasyAnimate", "video"): _EASY_ANIMATE,
    ("Echo", "memory_audio_waveforms"): Form("CS"),
    ("GlmImage", "image"): Form(is_list=True),
    ("Kandinsky6SR", "video"): Form(frame_step=4),
    ("KandinskyS2V", "audio"): Form("S", sample_rate=16_000),
    ("KandinskyV22Controlnet", "hint"): Form("BCHW", has_output_size=True),
    ("LTX2", "conditions"): Form(condition=f"{_LTX2}.pipeline_ltx2_condition:LTX2VideoCondition"),
    ("LTX2", "reference_conditions"): Form(condition=f"{_LTX2}.pipeline_ltx2_ic_lora:LTX2ReferenceCondition"),
    ("LTXCondition", "video"): Form(is_list=True, zipped_with="image"),
    ("Lucy", "video"): Form(sets_length=True),
    ("OmniGen", "input_images"): Form(is_list=True),
    ("StableAudio", "initial_audio_waveforms"): Form(on_vae=True),
    ("StableDiffusionDepth2Img", "depth_map"): Form("BHW"),
    ("Wan22Vace", "video"): Form(has_output_size=True),
    ("WanVACE", "video"): Form(has_output_size=True),
}


def form_of(pipeline_class: type, argument: str) -> Form:
    names = [base.__name__ for base in pipeline_class.__mro__]
    rows = (form for (prefix, name), form in FORMS.items() if name == argument for n in names if n.startswith(prefix))
    return next(rows, Form())
