"""The optimizers of the default preset and of the paper's."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nextitem.model.arrays import Floats
from nextitem.model.bert4rec.network import Bert4Rec
from nextitem.training.hyperparameters import Hyperparameters

_MOMENTUM = 0.95
_BETA_2 = 0.98  # decay rate of the squared gradient's moving average


class LearningRateScales(NamedTuple):
    """Factors of the hyperparameters' learning rates that are constant over a run."""

    encoder: float
    items: Floats  # [items]


class DefaultOptimizer:
    """Muon for the blocks' matrices, row-wise RMSProp for item embeddings, Adam for the rest."""

    def __init__(
        self, network: Bert4Rec, hyperparameters: Hyperparameters, scales: LearningRateScales
    ) -> None:
        self._hyperparameters, self._encoder = hyperparameters, network.encoder
        self._encoder_scale, embeddings = scales.encoder, network.item_embeddings
        self._item_scales = torch.from_numpy(scales.items).to(embeddings.device)[:, None]
        matrices: list[Tensor] = [
            layer.weight for layer in self._encoder.blocks.modules() if isinstance(layer, nn.Linear)
        ]
        matrix_ids = set(map(id, matrices))
        other_parameters = [p for p in self._encoder.parameters() if id(p) not in matrix_ids]
        self._muon = Muon(matrices, hyperparameters.weight_decay)
        self._rmsprop = RowWiseRMSProp(embeddings, hyperparameters.weight_decay)
        self._adam = torch.optim.Adam(other_parameters, betas=(0.9, _BETA_2), fused=True)

    def step(self, items: Tensor, embeddings: Tensor, schedule_scale: float) -> None:
        """`items` and `embeddings` are the result of `SampledSoftmaxLoss.backward`."""
        learning_rate = self._hyperparameters.learning_rate
        encoder_scale = schedule_scale * self._encoder_scale
        self._rmsprop.step(
            items, embeddings, schedule_scale * learning_rate * self._item_scales[items]
        )
        self._muon.step(encoder_scale * self._hyperparameters.muon_learning_rate)
        self._adam.param_groups[0]["lr"] = encoder_scale * learning_rate
        self._adam.step()
        self._encoder.zero_grad()


class PaperOptimizer:
    """AdamW for all parameters, with the gradient norm clipped at 5."""

    def __init__(
        self, network: Bert4Rec, hyperparameters: Hyperparameters, scales: LearningRateScales
    ) -> None:
        self._network = network
        self._learning_rate = hyperparameters.learning_rate * scales.encoder
        groups = [
            {
                "params": [p for p in network.parameters() if p.ndim == 2],
                "weight_decay": hyperparameters.weight_decay,
            },
            {"params": [p for p in network.parameters() if p.ndim != 2], "weight_decay": 0},
        ]
        self._adam = torch.optim.AdamW(groups, eps=1e-6, fused=True)

    def step(self, items: Tensor, embeddings: Tensor, schedule_scale: float) -> None:
        matrix = self._network.item_embeddings
        matrix.grad = torch.zeros_like(matrix).index_copy_(0, items, get_gradient(embeddings))
        nn.utils.clip_grad_norm_(self._network.parameters(), 5)
        for group in self._adam.param_groups:
            group["lr"] = schedule_scale * self._learning_rate
        self._adam.step()
        self._network.zero_grad()


class Muon:
    """`torch.optim.Muon`, but batching matrices of equal shape, which saves 10% of a step."""

    def __init__(self, matrices: list[Tensor], weight_decay: float) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        self._groups, self._weight_decay = list(by_shape.values()), weight_decay
        self._momenta = [torch.zeros_like(torch.stack(group)) for group in self._groups]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for group, momentum in zip(self._groups, self._momenta, strict=True):
            gradient = torch.stack([get_gradient(matrix) for matrix in group])
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            updates = _orthogonalize_matrices(gradient.lerp(momentum, _MOMENTUM))
            for matrix, update in zip(group, updates, strict=True):
                aspect_ratio = max(1, matrix.shape[0] / matrix.shape[1])
                matrix.mul_(1 - learning_rate * self._weight_decay)
                matrix.sub_(update, alpha=learning_rate * aspect_ratio**0.5)


class RowWiseRMSProp:
    """Updates only the batch's rows, so a step's cost is independent of the catalogue size."""

    def __init__(self, matrix: Tensor, weight_decay: float) -> None:
        self._matrix, self._weight_decay, self._step_count = matrix, weight_decay, 0
        self._mean_squares, self._last_update_steps = matrix.new_zeros(2, len(matrix), 1)

    @torch.no_grad()
    def step(self, rows: Tensor, values: Tensor, learning_rates: Tensor) -> None:
        self._step_count += 1
        gradient = get_gradient(values)
        elapsed_steps = self._step_count - self._last_update_steps[rows]  # decay is applied lazily
        mean_squares = self._mean_squares[rows] * _BETA_2**elapsed_steps
        mean_squares += (1 - _BETA_2) * gradient.square().mean(1, keepdim=True)
        self._mean_squares[rows], self._last_update_steps[rows] = mean_squares, self._step_count
        gradient_rms = (mean_squares / (1 - _BETA_2**self._step_count)).sqrt() + 1e-9
        decayed = values * (1 - learning_rates * self._weight_decay) ** elapsed_steps
        self._matrix.index_copy_(
            0, rows, decayed.addcmul_(gradient, -learning_rates / gradient_rms)
        )


def _orthogonalize_matrices(x: Tensor) -> Tensor:
    """Move the singular values of `x` [N, rows, columns] towards 1 by Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalize_matrices(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


def get_gradient(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad
