"""The adapters that come with Impasto. Each imports its upstream code only when it loads the weights."""

BUILTINS = ("impasto.external.builtin.bagel:Bagel", "impasto.external.builtin.hunyuan_image_3:HunyuanImage3")
