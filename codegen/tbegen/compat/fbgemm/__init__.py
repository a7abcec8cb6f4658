"""FBGEMM's table-batched embedding classes on tbegen's kernels. See docs/fbgemm.md."""

from tbegen.compat.fbgemm.definitions import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    MultiPassPrefetchConfig,
    RecordCacheMetrics,
    TailIdThreshold,
    UserEnabledConfigDefinition,
)
from tbegen.compat.fbgemm.dense import DenseTableBatchedEmbeddingBagsCodegen
from tbegen.compat.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    CounterWeightDecayMode,
    EmbeddingLocation,
    EmbOptimType,
    GradSumDecay,
    LearningRateMode,
    OptimType,
    PoolingMode,
    StepMode,
    WeightDecayMode,
)
from tbegen.compat.fbgemm.fused import DoesNotHavePrefix
from tbegen.compat.fbgemm.inference import IntNBitTableBatchedEmbeddingBagsCodegen
from tbegen.compat.fbgemm.sparse_type import FP8QuantizationConfig, QuantizationConfig, SparseType
from tbegen.compat.fbgemm.training import SplitTableBatchedEmbeddingBagsCodegen

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "CounterBasedRegularizationDefinition",
    "CounterWeightDecayMode",
    "CowClipDefinition",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "DoesNotHavePrefix",
    "EmainplaceModeDefinition",
    "EmbOptimType",
    "EmbeddingLocation",
    "EnsembleModeDefinition",
    "FP8QuantizationConfig",
    "GlobalWeightDecayDefinition",
    "GradSumDecay",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "LearningRateMode",
    "MultiPassPrefetchConfig",
    "OptimType",
    "PoolingMode",
    "QuantizationConfig",
    "RecordCacheMetrics",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "StepMode",
    "TailIdThreshold",
    "UserEnabledConfigDefinition",
    "WeightDecayMode",
]
