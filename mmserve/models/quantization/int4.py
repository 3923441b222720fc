"""GPTQ's and AWQ's weights, repacked at load into the kernel's layout."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmserve.errors import StartupError
from mmserve.models.decoder import Projection
from mmserve.models.quantization.int4_formats import MIDDLE_LEVEL, groups_kind, unpack, weight_kinds
from mmserve.models.quantization.projection import QuantizedProjection, checked
from mmserve.models.spec import Quantization
from mmserve_kernels.int4 import int4_linear
from mmserve_kernels.int4_layout import MAX_GROUP_SIZE, Int4Weight


class _Run(NamedTuple):
    """Outputs that take their inputs in one order, and so share a product."""

    columns: slice
    order: Tensor | None
    weight: Int4Weight
    bias: Tensor | None


class Int4Projection(QuantizedProjection):
    """With act-order, a group's inputs are scattered. They are sorted here, and so is each row."""

    def __init__(self, plain: Projection, quantization: Quantization) -> None:
        super().__init__(plain, quantization)
        self._group_size = quantization.group_size or self.inputs
        self._groups_kind = groups_kind(quantization)
        stored_group = min(quantization.group_size or MAX_GROUP_SIZE, MAX_GROUP_SIZE)
        words, scales = Int4Weight.empty(self.inputs, self.outputs, stored_group)
        self.words, self.scales = nn.Buffer(words), nn.Buffer(scales)
        orders = torch.empty(len(self.parts), self.inputs, dtype=torch.int32)
        self.orders = nn.Buffer(orders) if quantization.act_order else None

    def multiply(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self.outputs)
        for columns, order, weight, bias in self._runs:
            rows = x if order is None else x.index_select(1, order)
            int4_linear(rows, weight, bias, out[:, columns])
        return out

    @cached_property
    def _runs(self) -> list[_Run]:
        """Parts that read the same rows nearly always got the same order from the quantiser."""
        if self.orders is None:
            return [self._run(slice(None), None)]
        if (self.orders == self.orders[0]).all():
            return [self._run(slice(None), self.orders[0])]
        return list(map(self._run, self.columns.values(), self.orders))

    def _run(self, columns: slice, order: Tensor | None) -> _Run:
        bias = None if self.bias is None else self.bias[columns]
        return _Run(columns, order, Int4Weight(self.words, self.scales).columns(columns), bias)

    def scratch_bytes(self, tokens: int, dtype: torch.dtype, on_gpu: bool) -> int:
        unpacked = 8 * self.words.numel() * (dtype.itemsize + (not on_gpu))
        return unpacked + (self.orders is not None) * tokens * self.inputs * dtype.itemsize

    # Loading

    @property
    def kinds(self) -> set[str]:
        groups = {self._groups_kind} if self.orders is not None else set()
        return weight_kinds(self.quantization) | groups

    def is_idle(self, kind: str, tensor: Tensor) -> bool:
        if kind == self._groups_kind:
            return torch.equal(tensor.long(), self._groups_in_order())
        if kind == "bias":
            return not tensor.any()  # AutoGPTQ gives every layer a bias
        return kind == "weight_shape"

    def load_part(self, part: str, tensors: dict[str, Tensor]) -> None:
        groups, device = -(-self.inputs // self._group_size), self.words.device
        saved = {kind: tensors[kind].to(device) for kind in weight_kinds(self.quantization)}
        weight = unpack(self.quantization.format, saved, self.inputs, self.parts[part], groups)
        g_idx = tensors.get(self._groups_kind)
        self._fill(part, *weight, None if g_idx is None else self._sorting(g_idx).to(device))

    def randomize_part(self, part: str, bound: float) -> None:
        inputs, outputs, device = self.inputs, self.parts[part], self.words.device
        levels = torch.randint(1, 16, (inputs, outputs), dtype=torch.uint8, device=device)
        zeros = levels.new_full((-(-inputs // self._group_size), outputs), MIDDLE_LEVEL)
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)).to(device)
        self._fill(part, levels, zeros, torch.full(zeros.shape, bound / 7, device=device), order)

    def _groups_in_order(self) -> Tensor:
        return torch.arange(self.inputs) // self._group_size

    def _sorting(self, g_idx: Tensor) -> Tensor:
        checked(self._groups_kind, g_idx, (torch.int32, torch.int64), (self.inputs,))
        groups, order = g_idx.long().sort(stable=True)
        if not torch.equal(groups, self._groups_in_order()):
            raise StartupError(
                f"{self._groups_kind} does not give each group {self._group_size} inputs"
            )
        return order

    def _fill(
        self, part: str, levels: Tensor, zeros: Tensor, scales: Tensor, order: Tensor | None
    ) -> None:
        if self.orders is not None and order is not None:
            self.orders[list(self.parts).index(part)] = order
            levels = levels[order]
        weight = Int4Weight(self.words, self.scales).columns(self.columns[part])
        # A group that is larger than the kernel's is stored as several.
        groups = self._groups_in_order()[:: weight.group_size].to(levels.device)
        weight.fill(levels, zeros[groups], scales[groups])
