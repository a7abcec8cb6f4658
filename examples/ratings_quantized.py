"""Trains the film-rating model, then gives its held-out error and size in each row format."""

import argparse

import torch
from ratings import RatingModel, make_embedding, read_arguments, rmse, train_epoch

FORMATS = ("fp16", "fp8", "int8", "int4", "int2")


def main() -> None:
    args, ratings = read_arguments(argparse.ArgumentParser(description=__doc__))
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
