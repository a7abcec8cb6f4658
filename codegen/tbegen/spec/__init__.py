"""What users declare: signatures, tables, optimizers and their state."""

from tbegen.spec.optimizer import Optimizer, Row
from tbegen.spec.signature import Signature
from tbegen.spec.state import PerElement, PerRow
from tbegen.spec.table import Table

__all__ = ["Optimizer", "PerElement", "PerRow", "Row", "Signature", "Table"]
