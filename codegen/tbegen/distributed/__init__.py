"""Tables that are spread over the ranks of a torch.distributed job."""

from torch.distributed.tensor import Partial, Replicate

from tbegen.distributed.dbuffer import DBuffer, Flat
from tbegen.distributed.embedding import ShardedEmbedding
from tbegen.distributed.routing import RoutedBatch

__all__ = ["DBuffer", "Flat", "Partial", "Replicate", "RoutedBatch", "ShardedEmbedding"]
