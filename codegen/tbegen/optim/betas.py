"""torch's keyword `betas`, for optimizers whose fields are `beta1` and `beta2`."""

import functools
import inspect
from typing import Any

from tbegen.errors import SpecError
from tbegen.spec import Optimizer


class TakesBetas(Optimizer):
    """Adds `betas=(beta1, beta2)` to the constructor that attrs writes for each subclass."""

    __slots__ = ()

    @classmethod
    def __attrs_init_subclass__(cls) -> None:
        construct = cls.__init__
        names = set(list(inspect.signature(construct).parameters)[1:])
        if "betas" in names or not names >= {"beta1", "beta2"}:
            return

        @functools.wraps(construct)
        def with_betas(self: TakesBetas, *args: Any, betas: Any = None, **keywords: Any) -> None:
            if betas is not None:
                # attrs.evolve passes every field, also those that `betas` is to replace.
                if keywords.keys() & {"beta1", "beta2"} and keywords.keys() != names:
                    raise SpecError(f"{cls.__name__} got betas, and beta1 or beta2; use one form")
                try:
                    keywords["beta1"], keywords["beta2"] = betas
                except (TypeError, ValueError):
                    raise SpecError(f"{cls.__name__} got betas={betas!r}; use a pair") from None
            construct(self, *args, **keywords)

        cls.__init__ = with_betas  # type: ignore[assignment, method-assign]
