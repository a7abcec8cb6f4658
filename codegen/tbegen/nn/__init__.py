"""The modules, their autograd, and the torch.optim classes."""

from tbegen.nn.clipping import clip_grad_norm_
from tbegen.nn.embedding import TableBatchedEmbedding
from tbegen.nn.sparse_optimizer import SparseOptimizer

__all__ = ["SparseOptimizer", "TableBatchedEmbedding", "clip_grad_norm_"]
