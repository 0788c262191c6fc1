"""The worker's service for a diffusion model. The HTTP process never imports this package."""
