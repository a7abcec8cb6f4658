"""Trains the film-rating model, then gives its held-out error and size in each row format."""

import argparse
from pathlib import Path

import torch
from ratings import RatingModel, make_embedding, rmse, train_epoch
from ratings_data import DataError, load

FORMATS = ("fp16", "fp8", "int8", "int4", "int2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds ratings.dat and movies.dat")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        ratings = load(args.folder)
    except DataError as error:
        parser.exit(2, f"error: {error}\n")

    torch.manual_seed(0)
    train, held_out = ratings.split()
    mean = train.scores.mean().item()
    embedding = make_embedding(ratings)
    model = RatingModel(embedding, mean)
    for epoch in range(1, args.epochs + 1):
        train_epoch(model, train, epoch)

    full_size = sum(weight.nbytes for weight in embedding.weights())
    print(f"Root mean squared error on {len(held_out):,} held-out ratings, and the tables' size:")
    print("format    error      bytes  share")
    print(f"float32  {rmse(model, held_out):.4f}  {full_size:9,}   100%")
    for name in FORMATS:
        served = embedding.quantize(name)
        error = rmse(RatingModel(served, mean), held_out)
        print(f"{name:7}  {error:.4f}  {served.nbytes:9,}  {served.nbytes / full_size:5.0%}")


if __name__ == "__main__":
    main()
