"""The modules, their autograd, and the torch.optim classes."""

from tbegen.nn import data_parallel
from tbegen.nn.clipping import clip_grad_norm_
from tbegen.nn.embedding import TableBatchedEmbedding
from tbegen.nn.quantized import QuantizedEmbedding
from tbegen.nn.sparse_optimizer import SparseOptimizer

__all__ = ["QuantizedEmbedding", "SparseOptimizer", "TableBatchedEmbedding", "clip_grad_norm_"]

data_parallel.watch_wrappers()
