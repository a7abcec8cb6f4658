"""Embedding tables whose ids are any int64, kept in memory or on disk."""

from tbegen.kv.embedding import KeyValueEmbedding
from tbegen.kv.files import StoreError
from tbegen.kv.part import Saved
from tbegen.kv.stores import DramStore, RocksDBStore
from tbegen.kv.table import KeyValueTable

__all__ = [
    "DramStore",
    "KeyValueEmbedding",
    "KeyValueTable",
    "RocksDBStore",
    "Saved",
    "StoreError",
]
