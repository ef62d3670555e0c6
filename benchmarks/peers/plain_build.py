"""The plain build: the paper's BERT4Rec (d=64, padded to 200) on ONNX Runtime, one request at a
time, scored at the last position. Its weights are random, which does not change its speed."""

import io
import os
import warnings

import numpy as np
import torch
from plain_route import ScoreFunction, parser, run_server
from torch import nn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

HIDDEN_SIZE, SEQUENCE_LENGTH, HEAD_COUNT, LAYER_COUNT = 64, 200, 2, 2


class ReferenceBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        self.output_projection = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.feed_forward = nn.Sequential(
            nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE),
            nn.GELU(),
            nn.Linear(4 * HIDDEN_SIZE, HIDDEN_SIZE),
        )
        self.norms = nn.ModuleList([nn.LayerNorm(HIDDEN_SIZE), nn.LayerNorm(HIDDEN_SIZE)])

    def forward(self, x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).view(SEQUENCE_LENGTH, 3, HEAD_COUNT, -1).permute(1, 2, 0, 3)
        weights = (q / (HIDDEN_SIZE / HEAD_COUNT) ** 0.5 @ k.transpose(1, 2) + padding).softmax(-1)
        attended = (weights @ v).transpose(0, 1).reshape(SEQUENCE_LENGTH, HIDDEN_SIZE)
        x = self.norms[0](x + self.output_projection(attended))
        return self.norms[1](x + self.feed_forward(x))


class ReferenceBert4Rec(nn.Module):
    def __init__(self, item_count: int) -> None:
        super().__init__()
        self.item_embeddings = nn.Embedding(item_count + 2, HIDDEN_SIZE)  # padding, items, [MASK]
        self.positions = nn.Parameter(torch.randn(SEQUENCE_LENGTH, HIDDEN_SIZE))
        self.blocks = nn.ModuleList(ReferenceBlock() for _ in range(LAYER_COUNT))
        self.projection = nn.Sequential(nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.GELU())
        for weight in (self.item_embeddings.weight, self.positions):
            nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.item_embeddings(tokens) + self.positions
        padding = (tokens == 0) * -1e4
        for block in self.blocks:
            x = block(x, padding)
        return self.projection(x[-1:]) @ self.item_embeddings.weight[:-1].T


def create_scorer(item_count: int) -> ScoreFunction:
    graph = io.BytesIO()
    example = torch.ones(SEQUENCE_LENGTH, dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            ReferenceBert4Rec(item_count), (example,), graph, input_names=["tokens"], dynamo=False
        )
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.getvalue(), session_options)

    def score_items(history: list[int]) -> np.ndarray:
        recent = [*history[1 - SEQUENCE_LENGTH :], item_count + 1]
        tokens = np.zeros(SEQUENCE_LENGTH, np.int64)
        tokens[-len(recent) :] = recent
        return session.run(None, {"tokens": tokens})[0][0]

    return score_items


if __name__ == "__main__":
    options = parser.parse_args()
    run_server(create_scorer(options.items), options)
