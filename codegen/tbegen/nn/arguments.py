"""Checks what callers pass to a module's constructor."""

from collections.abc import Iterable

from tbegen.errors import SpecError
from tbegen.spec import Signature, Table, table
from tbegen.spec.validation import MAX_FEATURES, limited_list, whole_number


def named_tables(tables: Iterable[Table]) -> tuple[Table, ...]:
    return table.named_tables(tables, Table)


def feature_tables(feature_table_map: Iterable[int] | None, tables: int) -> tuple[int, ...]:
    if feature_table_map is None:
        return tuple(range(tables))
    remedy = "split the features between modules"
    given = limited_list("feature_table_map", feature_table_map, MAX_FEATURES, remedy)
    if not given:
        raise SpecError(
            f"feature_table_map is {feature_table_map!r}; list each feature's table, or pass None"
        )
    return tuple(whole_number("a member of feature_table_map", t, 0, tables - 1) for t in given)


def require_supported(signature: Signature) -> None:
    if signature.pooling == "none" and len(signature.dims) > 1:
        raise SpecError(
            f"pooling 'none' needs one width, but the tables have {list(signature.dims)}; use a "
            "module for each width"
        )
