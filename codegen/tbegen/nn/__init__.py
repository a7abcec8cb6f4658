"""The modules, their autograd, and the torch.optim classes."""

from tbegen.nn import data_parallel
from tbegen.nn.clipping import clip_grad_norm_
from tbegen.nn.combined import CombinedOptimizer
from tbegen.nn.converting import convert, split_parameters
from tbegen.nn.drop_in import Embedding, EmbeddingBag
from tbegen.nn.embedding import TableBatchedEmbedding
from tbegen.nn.quantized import QuantizedEmbedding
from tbegen.nn.sparse_optimizer import SparseOptimizer

__all__ = [
    "CombinedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "QuantizedEmbedding",
    "SparseOptimizer",
    "TableBatchedEmbedding",
    "clip_grad_norm_",
    "convert",
    "split_parameters",
]


data_parallel.watch_wrappers()
