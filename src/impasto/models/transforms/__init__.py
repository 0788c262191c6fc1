"""One `ModelTransform` for each load option. `impasto.models.loading.TRANSFORMS` lists them in order."""
