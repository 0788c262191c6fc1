"""A toy external model and its adapter. A Qwen2 decoder stack reads a prompt into a KV cache, and then denoises."""

import json

import diffusers
import torch
import transformers
from safetensors.torch import load_model, save_model

from impasto.external import ExternalModel, Pictures

LAYERS = 4


class ReturnsTuple(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states, **inputs):
        return (self.layer(hidden_states, **inputs),)


class ReturnsCache(ReturnsTuple):
    def forward(self, *args, **inputs):
        return self.layer(inputs.pop("sequence"), **inputs), inputs["past_key_values"]


class Network(torch.nn.Module):
    """The denoiser. `style` is how its layers are called: as in transformers, or as in older copies of its code."""

    def __init__(self, style):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.Qwen2Config(**sizes, vocab_size=256, num_hidden_layers=LAYERS, initializer_range=0.1)
        self.style, self.llm = style, transformers.Qwen2Model(config)
        self.layers_in = torch.nn.ModuleList([torch.nn.Linear(13, 32)])  # must not be mistaken for the block stack
        self.out = torch.nn.Linear(32, 12)
        if wrap := {"tuple": ReturnsTuple, "cache": ReturnsCache}.get(style):
            self.llm.layers = torch.nn.ModuleList(map(wrap, self.llm.layers))

    def stack(self, states, cache):
        if self.style == "stock":
            return self.llm(inputs_embeds=states, past_key_values=cache, use_cache=True).last_hidden_state
        positions = torch.arange(states.shape[1])[None] + cache.get_seq_length()
        inputs = {"position_embeddings": self.llm.rotary_emb(states, positions), "attention_mask": None}
        for layer in self.llm.layers:
            if self.style == "tuple":
                states = layer(states, past_key_values=cache, **inputs)[0]
            else:
                states, cache = layer(sequence=states, past_key_values=cache, **inputs)
        return self.llm.norm(states)

    def embed(self, tokens):
        return self.llm.embed_tokens(torch.tensor([tokens]))

    def forward(self, latent, level, cache, prefix=None):
        """A `prefix` is read along with the latent, and stays in the cache."""
        states = self.layers_in[0](torch.cat([latent, level.expand(*latent.shape[:2], 1)], dim=2))
        kept = cache.get_seq_length() + len(prefix or ())
        states = self.stack(torch.cat([self.embed(prefix), states], dim=1) if prefix else states, cache)
        for layer in cache.layers:
            layer.crop(kept - layer.get_seq_length())
        return self.out(states[:, -latent.shape[1] :])


class ToyModel(ExternalModel):
    files = ("net.safetensors",)
    precisions = ("fp32",)
    size_step = 2

    @classmethod
    def recognizes(cls, folder):
        return (folder / "toy.json").is_file()

    @classmethod
    def defaults(cls, folder):
        return {"num_inference_steps": json.loads((folder / "toy.json").read_text())["steps"]}

    def __init__(self, setup):
        self.network = Network(json.loads((setup.folder / "toy.json").read_text())["style"]).eval()
        load_model(self.network, setup.folder / "net.safetensors")
        self.denoiser, self.blocks = self.network, self.network.llm.layers

    def __call__(self, prompt, generator, height=8, width=8, num_inference_steps=50, thoughts=2) -> Pictures:
        # The last two CFG branches have the same shape, and stop early. In the "tuple" style, step 1 reads the text.
        texts = [list(text.encode()) for text in (prompt, "no", "so")]
        caches = [transformers.DynamicCache() for _ in texts]
        for text, cache in zip(texts, caches, strict=True) if self.network.style != "tuple" else ():
            for _ in range(thoughts):
                self.pause()
                text = [int(self.network.stack(self.network.embed(text), cache)[0, -1].argmax())]
        scheduler = self.follow(diffusers.FlowMatchEulerDiscreteScheduler())
        scheduler.set_timesteps(num_inference_steps)
        latent = torch.randn(1, height * width // 4, 12, generator=generator)
        for timestep in scheduler.timesteps:
            outputs = [
                self.denoiser(latent, timestep / 1000, cache, None if cache.get_seq_length() else text)
                for text, cache in zip(texts[: 3 if timestep > 200 else 1], caches, strict=False)
            ]
            velocity = outputs[0] + sum(outputs[0] - other for other in outputs[1:])
            latent = scheduler.step(velocity, timestep, latent).prev_sample
        return Pictures([(latent / 6 + 0.5).reshape(height, width, 3).numpy()])


def build(folder, style="stock"):
    torch.manual_seed(0)
    save_model(Network(style), folder / "net.safetensors")
    (folder / "toy.json").write_text(json.dumps({"style": style, "steps": 10}))
    return folder


@torch.no_grad()
def run_alone(model, prompt, seed, steps=10):
    """Call the adapter without an engine, and return its image as 8-bit pixels."""
    output = model(prompt, torch.Generator().manual_seed(seed), num_inference_steps=steps)
    return (output.images[0].clip(0, 1) * 255).round().astype("uint8")
