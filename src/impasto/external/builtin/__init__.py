"""The adapters that come with Impasto. None imports its makers' code before it is told to load."""

BUILTINS = (
    "impasto.external.builtin.bagel:Bagel",
    "impasto.external.builtin.hunyuan_image_3:HunyuanImage3",
)
