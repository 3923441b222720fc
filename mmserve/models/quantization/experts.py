"""A layer's experts, of whose two matrices one or both are quantised."""

from typing import Any

from torch import Tensor, nn

from mmserve.models.layers.experts import Experts
from mmserve.models.quantization.expert_matrices import ExpertMatrix, Fp8Matrix, Int4Matrix
from mmserve.models.spec import Quantization
from mmserve_kernels.experts.weights import ExpertWeights

MATRIX_PARTS = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}


class QuantizedExperts(Experts):
    def __init__(self, plain: Experts, quantization: Quantization, matrices: list[str]) -> None:
        super().__init__(plain.spec, plain.decoder, plain.name)
        self.shares = plain.shares
        kind = Fp8Matrix if quantization.is_fp8 else Int4Matrix
        self.matrices: dict[str, ExpertMatrix[Any]] = {}
        for matrix in matrices:
            delattr(self, matrix)
            shares = {part: self.shares[part] for part in MATRIX_PARTS[matrix]}
            self.matrices[matrix] = kind(self.spec.count, shares, quantization)
        self.registered_matrices = nn.ModuleList(self.matrices.values())

    def weights(self, matrix: str) -> ExpertWeights:
        quantized = self.matrices.get(matrix)
        return quantized.weights if quantized else super().weights(matrix)

    def own_views(self) -> dict[str, Tensor]:
        plain: dict[str, Tensor] = {}
        for matrix, weight in self.named_parameters():
            parts = MATRIX_PARTS[matrix]
            plain |= zip(parts, weight.chunk(len(parts), dim=1), strict=True)
        return {
            f"{name}.weight": plain[part][expert]
            for name, expert, part in self.parts()
            if part in plain
        }
