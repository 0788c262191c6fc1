"""The changes that load options make to a loaded model. `impasto.models.model` lists them in order."""
