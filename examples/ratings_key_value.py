"""Trains the film-rating model on the ids that the files give, with no vocabulary of them."""

import argparse
from pathlib import Path

from ratings import ADAGRAD, DIM, RatingModel, read_arguments, rmse, train_epoch

import tbegen
from tbegen.kv import DramStore, KeyValueEmbedding, KeyValueTable, RocksDBStore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rocksdb", type=Path, metavar="FOLDER", help="keep the rows on disk")
    args, ratings = read_arguments(parser)
    try:
        embedding = KeyValueEmbedding(
            [KeyValueTable(DIM, name) for name in ("user", "film", "genre")],
            tbegen.optim.Adagrad(**ADAGRAD),
            pooling="mean",
            store=RocksDBStore(args.rocksdb, cache_rows=6000) if args.rocksdb else DramStore(),
        )
    except tbegen.TbegenError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{len(ratings.film_ids):,} films, with ids up to {int(ratings.film_ids.max()):,}")

    train, held_out = ratings.split()
    mean = train.scores.mean().item()
    model = RatingModel(embedding, mean, raw_ids=True)
    with embedding:
        for epoch in range(1, args.epochs + 1):
            print(f"epoch {epoch}: loss {train_epoch(model, train, epoch):.6f}", flush=True)
        model.eval()  # so that held-out users and films get no rows
        print(f"Root mean squared error on {len(held_out):,} held-out ratings:")
        print(f"  tbegen               {rmse(model, held_out):.4f}")
        print(f"  predicting the mean  {(held_out.scores - mean).square().mean().sqrt():.4f}")
        for name, stats in embedding.stats()["tables"].items():
            print(f"{name}: {stats['rows']:,} rows, {stats['rows_in_memory']:,} of them in memory")


if __name__ == "__main__":
    main()
