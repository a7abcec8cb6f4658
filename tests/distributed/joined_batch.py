"""Every rank's batch, and the one batch that a single process would see in their place."""

import itertools

import attrs
import torch


@attrs.frozen
class Bags:
    """One rank's batch, feature by feature."""

    ids: list[torch.Tensor]
    lengths: list[torch.Tensor]
    weights: list[torch.Tensor]

    @classmethod
    def random(cls, rows, size, seed):
        """`rows` has an entry for each feature. Some bags are empty, and many rows repeat."""
        generator = torch.Generator().manual_seed(seed)
        lengths = [torch.randint(5 if n else 1, (size,), generator=generator) for n in rows]
        ids = [
            torch.randint(max(n, 1), (int(bags.sum()),), generator=generator)
            for n, bags in zip(rows, lengths, strict=True)
        ]
        return cls(ids, lengths, [torch.rand(len(part), generator=generator) for part in ids])

    @classmethod
    def joined(cls, batches):
        fields = zip(*(attrs.astuple(batch, recurse=False) for batch in batches), strict=True)
        return cls(*([torch.cat(parts) for parts in zip(*field, strict=True)] for field in fields))

    def arguments(self):
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *self.lengths]).cumsum(0)
        return torch.cat(self.ids), offsets


def samples_of(rank, batches):
    """The rows of the joined pooled output that belong to `rank`."""
    ends = [0, *itertools.accumulate(len(batch.lengths[0]) for batch in batches)]
    return torch.arange(ends[rank], ends[rank + 1])


def positions_of(rank, batches):
    """Where the ids of `rank` stand in the joined batch."""
    owners = [
        torch.full_like(batch.ids[feature], owner)
        for feature in range(len(batches[0].ids))
        for owner, batch in enumerate(batches)
    ]
    return (torch.cat(owners) == rank).nonzero().flatten()
