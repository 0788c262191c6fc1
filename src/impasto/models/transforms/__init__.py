"""One `ModelTransform` for each load option. `impasto.models.model.TRANSFORMS` lists them in order."""
