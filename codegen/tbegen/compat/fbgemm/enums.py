"""FBGEMM's enums and configuration classes, with its names, values and defaults."""

import dataclasses
import enum
from typing import Any, NamedTuple, TypeVar

import torch

from tbegen.errors import SpecError

_Member = TypeVar("_Member", bound=enum.Enum)


def member_of(kind: type[_Member], value: object, argument: str) -> _Member:
    """Our member, given it, its value, or fbgemm_gpu's member of the same name."""
    if isinstance(value, enum.Enum):
        if type(value).__name__ == kind.__name__ and value.name in kind.__members__:
            return kind[value.name]
    elif any(member.value == value for member in kind):
        return kind(value)
    choices = ", ".join(kind.__members__)
    raise SpecError(f"{argument} is {value!r}; use a member of {kind.__name__}: {choices}")


class _Interchangeable(enum.Enum):
    """Equal to fbgemm_gpu's member of the same name, as the IntEnums are by themselves."""

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, enum.Enum) and type(other).__name__ == type(self).__name__
        return same_kind and self.name == getattr(other, "name", None)

    def __hash__(self) -> int:
        return hash(self.name)


def _from_str(kind: type[_Member], key: str) -> _Member:
    if key.upper() not in kind.__members__ or not key.islower():
        choices = [name.lower() for name in kind.__members__]
        raise ValueError(f"{key!r} names no {kind.__name__}; use one of {choices}")
    return kind[key.upper()]


class PoolingMode(enum.IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self is not PoolingMode.NONE

    @classmethod
    def from_str(cls, key: str) -> "PoolingMode":
        return _from_str(cls, key)


class EmbeddingLocation(enum.IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def str_values(cls) -> list[str]:
        return [member.name.lower() for member in cls]

    @classmethod
    def from_str(cls, key: str) -> "EmbeddingLocation":
        return _from_str(cls, key)


class ComputeDevice(enum.IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        return cls.CUDA if torch.cuda.is_available() else cls.CPU


class CacheAlgorithm(_Interchangeable):
    LRU = 0
    LFU = 1


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class CounterWeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    ADAGRADW = 3


class LearningRateMode(enum.IntEnum):
    EQUAL = -1
    TAIL_ID_LR_INCREASE = 0
    TAIL_ID_LR_DECREASE = 1
    COUNTER_SGD = 2


class GradSumDecay(enum.IntEnum):
    NO_DECAY = -1
    CTR_DECAY = 0


class StepMode(enum.IntEnum):
    NONE = 0
    USE_COUNTER = 1
    USE_ITER = 2


class EmbOptimType(_Interchangeable):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    NONE = "none"

    def __str__(self) -> str:
        return self.value


OptimType = EmbOptimType


class QuantizationConfig:
    """A row format's parameters. Only FP8 has any."""

    def __init__(self) -> None:
        self.config: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        return self.config.get(name, -1)


class FP8QuantizationConfig(QuantizationConfig):
    def __init__(self, exponent_bits: int, exponent_bias: int) -> None:
        top_exponent, mantissa_bits = 2**exponent_bits - 2 - exponent_bias, 7 - exponent_bits
        self.config = {
            "exponent_bits": exponent_bits,
            "exponent_bias": exponent_bias,
            "max_position": 2.0**top_exponent * (2 - 2.0**-mantissa_bits),
        }


class _Format(NamedTuple):
    number: int
    dtype: torch.dtype
    bits: int
    alignment: int
    is_float: bool


_FORMATS = {
    "fp32": _Format(0, torch.float32, 32, 1, True),
    "fp16": _Format(1, torch.float16, 16, 2, True),
    "int8": _Format(2, torch.uint8, 8, 4, False),
    "int4": _Format(3, torch.quint4x2, 4, 8, False),
    "int2": _Format(4, torch.quint2x4, 2, 16, False),
    "bf16": _Format(5, torch.bfloat16, 16, 2, True),
    "fp8": _Format(6, torch.uint8, 8, 4, True),
    "mx4": _Format(7, torch.uint8, 4, 8, False),
    "nfp8": _Format(8, torch.float8_e4m3fn, 8, 4, True),
}


class SparseType(_Interchangeable):
    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        for member in SparseType:
            if member.as_int() == ty:
                return member
        raise ValueError(f"no SparseType has the number {ty}; use 0 to {len(SparseType) - 1}")

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        if is_mx and dtype == torch.uint8:
            return SparseType.MX4
        twins = {torch.int8: torch.uint8, torch.float8_e4m3fnuz: torch.float8_e4m3fn}
        for name, row_format in _FORMATS.items():
            if row_format.dtype == twins.get(dtype, dtype):
                return SparseType(name)
        raise ValueError(f"no SparseType is stored as {dtype}")

    def as_int(self) -> int:
        return _FORMATS[self.value].number

    def as_dtype(self) -> torch.dtype:
        return _FORMATS[self.value].dtype

    def bit_rate(self) -> int:
        return _FORMATS[self.value].bits

    def align_size(self) -> int:
        return _FORMATS[self.value].alignment

    def is_float(self) -> bool:
        return _FORMATS[self.value].is_float

    def default_config(self) -> QuantizationConfig:
        return FP8QuantizationConfig(4, 7) if self is SparseType.FP8 else QuantizationConfig()


class DoesNotHavePrefix(Exception):
    """`get_states` was asked for a state that the optimizer does not keep."""


class RecordCacheMetrics(NamedTuple):
    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 1024 * 1024


# Dataclasses as in FBGEMM, since callers pass them to `dataclasses.asdict` and to OmegaConf.
# The modules read them by attribute, so fbgemm_gpu's own instances serve as well.


@dataclasses.dataclass(frozen=True)
class TailIdThreshold:
    val: float = 0
    is_ratio: bool = False


@dataclasses.dataclass(frozen=True)
class CounterBasedRegularizationDefinition:
    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: LearningRateMode = LearningRateMode.EQUAL
    grad_sum_decay: GradSumDecay = GradSumDecay.NO_DECAY
    tail_id_threshold: TailIdThreshold = dataclasses.field(default_factory=TailIdThreshold)
    max_counter_update_freq: int = 1000


@dataclasses.dataclass(frozen=True)
class CowClipDefinition:
    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0


@dataclasses.dataclass(frozen=True)
class GlobalWeightDecayDefinition:
    start_iter: int = 0
    lower_bound: float = 0.0


@dataclasses.dataclass(frozen=True)
class UserEnabledConfigDefinition:
    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


@dataclasses.dataclass(frozen=True)
class EnsembleModeDefinition:
    step_ema: float = 10000
    step_swap: float = 10000
    step_start: float = 0
    step_ema_coef: float = 0.6
    step_mode: StepMode = StepMode.USE_ITER


@dataclasses.dataclass(frozen=True)
class EmainplaceModeDefinition:
    step_ema: float = 10
    step_start: float = 0
    step_ema_coef: float = 0.6
