"""The kinds of weight update in a LoRA file: dense, low-rank, LoHa and LoKr. Each is an outputs x inputs matrix."""

import math
from collections.abc import Callable

import torch
from torch.nn.functional import linear


def frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    """Wrap a tensor as a parameter without gradients, so that offload and sleep move it."""
    return torch.nn.Parameter(tensor.contiguous(), requires_grad=False)


class Update(torch.nn.Module):
    """A matrix that is added to a weight, kept in the factors in which it was trained."""

    shape: tuple[int, int]

    def matrix(self) -> torch.Tensor:
        raise NotImplementedError

    def is_zero(self) -> bool:
        """Whether one of its factors is all zeros."""
        return not all(factor.any() for factor in self.parameters())

    def take(self, rows: torch.Tensor) -> "Update":
        """Return the update for only these output rows, such as the queries of a fused QKV projection."""
        raise NotImplementedError

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(inputs, self.matrix())


class Dense(Update):
    """A full-rank weight delta, as stored under a `.diff` key."""

    def __init__(self, difference: torch.Tensor) -> None:
        super().__init__()
        self.difference = frozen(difference.reshape(len(difference), -1))
        self.shape = self.difference.shape[0], self.difference.shape[1]

    def matrix(self) -> torch.Tensor:
        return self.difference

    def take(self, rows: torch.Tensor) -> "Dense":
        return Dense(self.difference[rows])


class LowRank(Update):
    """The product of two thin matrices, as in LoRA and LoCon."""

    def __init__(self, up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__()
        self.up, self.down = frozen(up.flatten(1)), frozen(down.flatten(1))
        if self.up.shape[1] != self.down.shape[0]:
            raise ValueError(f"its factors have ranks {self.up.shape[1]} and {self.down.shape[0]}")
        self.shape = self.up.shape[0], self.down.shape[1]

    def matrix(self) -> torch.Tensor:
        return self.up @ self.down

    def take(self, rows: torch.Tensor) -> "LowRank":
        return LowRank(self.up[rows], self.down)

    def times(self, factor: float) -> "LowRank":
        # Half of the exponent goes to each side, so that neither underflows in float16.
        half = 2.0 ** (math.frexp(factor)[1] // 2)
        return LowRank(self.up * (factor / half), self.down * half)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return linear(linear(inputs, self.down), self.up)


class Hadamard(Update):
    """The elementwise product of two low-rank matrices, as in LoHa."""

    def __init__(self, first: LowRank, second: LowRank) -> None:
        super().__init__()
        if first.shape != second.shape:
            raise ValueError(f"its factors have shapes {first.shape} and {second.shape}")
        self.first, self.second, self.shape = first, second, first.shape

    def matrix(self) -> torch.Tensor:
        return self.first.matrix() * self.second.matrix()

    def take(self, rows: torch.Tensor) -> "Hadamard":
        return Hadamard(self.first.take(rows), self.second.take(rows))


class Kronecker(Update):
    """The Kronecker product of two matrices, as in LoKr, or some rows of it."""

    rows: torch.Tensor | None

    def __init__(self, outer: torch.Tensor, inner: torch.Tensor, rows: torch.Tensor | None = None) -> None:
        super().__init__()
        self.outer, self.inner = frozen(outer.flatten(1)), frozen(inner.flatten(1))
        self.register_buffer("rows", rows)
        outputs = len(outer) * len(inner) if rows is None else len(rows)
        self.shape = outputs, self.outer.shape[1] * self.inner.shape[1]

    def matrix(self) -> torch.Tensor:
        product = torch.kron(self.outer, self.inner)
        return product if self.rows is None else product[self.rows]

    def take(self, rows: torch.Tensor) -> "Kronecker":
        size, first = len(self.inner), int(rows.min()) // len(self.inner)
        return Kronecker(self.outer[first : int(rows.max()) // size + 1], self.inner, rows - first * size)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        groups = linear(inputs.unflatten(-1, (self.outer.shape[1], -1)), self.inner)
        outputs = linear(groups.transpose(-1, -2), self.outer).transpose(-1, -2).flatten(-2)
        return outputs if self.rows is None else outputs.index_select(-1, self.rows)


def build_updates(
    tensors: dict[str, torch.Tensor], factor_for: Callable[[int | None], float]
) -> tuple[Update | None, Update | None]:
    """Build the updates of a layer's weight and bias from its tensors by role, and pop the tensors that they use.

    `factor_for` returns the multiplier for a rank, usually alpha / rank. A missing tensor raises KeyError.
    """

    def low_rank(up: str, down: str, core: str) -> LowRank:
        left, right = tensors.pop(up), tensors.pop(down)
        if core not in tensors:
            return LowRank(left, right)
        # In Tucker form a convolution's kernel is in the core, and LoKr and LoHa store the left factor transposed.
        right = torch.einsum("ij...,jk->ik...", tensors.pop(core), right.flatten(1))
        return LowRank(left if core == "mid" else left.T, right)

    weight: Update | None = None
    biases = [tensors.pop("bias_diff")] if "bias_diff" in tensors else []
    if "down" in tensors or "up" in tensors:
        product = low_rank("up", "down", "mid")
        weight = product.times(factor := factor_for(len(product.down)))
        biases += [tensors.pop("up_bias") * factor] if "up_bias" in tensors else []
    elif "embedding_down" in tensors:
        product = LowRank(tensors.pop("embedding_down").T, tensors.pop("embedding_up").T)
        weight = product.times(factor_for(len(product.down)))
    elif any(role.startswith("hada") for role in tensors):
        first, second = (low_rank(f"hada_w{side}_a", f"hada_w{side}_b", f"hada_t{side}") for side in "12")
        weight = Hadamard(first.times(factor_for(len(first.down))), second)
    elif any(role.startswith("lokr") for role in tensors):
        rank, sides = None, []
        for side in "12":
            if f"lokr_w{side}" in tensors:
                sides.append(tensors.pop(f"lokr_w{side}"))
            else:
                product = low_rank(f"lokr_w{side}_a", f"lokr_w{side}_b", f"lokr_t{side}")
                rank = len(product.down)
                sides.append(product.matrix())
        weight = Kronecker(sides[0] * factor_for(rank), sides[1])
    elif "diff" in tensors:
        weight = Dense(torch.atleast_1d(tensors.pop("diff")))
    return weight, Dense(torch.stack(biases).sum(0).flatten()) if biases else None
