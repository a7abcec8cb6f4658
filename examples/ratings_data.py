"""Reads film ratings in the layout of MovieLens and MovieTweetings.

A folder holds `ratings.dat` (user::film::rating::time) and `movies.dat` (film::title::genres,
joined by `|`), or `ratings.csv` and `movies.csv`, whose headings may give another order.
"""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import attrs
import torch

_NO_GENRES = ("", "(no genres listed)")
_HEADINGS = {
    **dict.fromkeys(["user", "userid"], "user"),
    **dict.fromkeys(["film", "filmid", "movie", "movieid"], "film"),
    "rating": "rating",
    "genres": "genres",
}


class DataError(ValueError):
    """Its message names the file, the line and the remedy."""


@attrs.frozen
class Ratings:
    """A rating in each position of `users`, `films` and `scores`."""

    users: torch.Tensor
    """Positions in `user_ids`."""
    films: torch.Tensor
    """Positions in `film_ids` and `film_genres`."""
    scores: torch.Tensor
    user_ids: torch.Tensor
    """The ids as the files give them, which may be sparse."""
    film_ids: torch.Tensor
    film_genres: torch.Tensor
    """`[films, genres]`: whether a film has a genre."""

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, positions: torch.Tensor) -> "Ratings":
        users, films, scores = self.users[positions], self.films[positions], self.scores[positions]
        return attrs.evolve(self, users=users, films=films, scores=scores)

    def split(self, held_out: float = 0.1, seed: int = 0) -> tuple["Ratings", "Ratings"]:
        """At random, into ratings to train on and ratings to test on."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        count = max(1, round(held_out * len(self)))
        return self.select(order[count:]), self.select(order[:count])

    def batches(self, size: int, seed: int = 0) -> Iterator["Ratings"]:
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return map(self.select, order.split(size))

    def bags(self, raw_ids: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """The indices and offsets of three features: the user, the film, and the film's genres."""
        users = self.user_ids[self.users] if raw_ids else self.users
        films = self.film_ids[self.films] if raw_ids else self.films
        genres = self.film_genres[self.films]
        sizes = torch.cat([torch.ones(2 * len(self), dtype=torch.int64), genres.sum(dim=1)])
        offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        return torch.cat([users, films, genres.nonzero()[:, 1]]), offsets


def load(folder: Path) -> Ratings:
    movies, ratings = _find(folder, "movies"), _find(folder, "ratings")
    genres_of = _read_genres(movies)
    users, films, scores = [], [], []
    wanted = ["user", "film", "rating"]
    for place, (user, film, score) in _records(ratings, [*wanted, "time"], wanted):
        users.append(_id(place, "user", user))
        films.append(_id(place, "film", film))
        scores.append(_score(place, score))
        if films[-1] not in genres_of:
            raise DataError(f"{place}: film {film} is not in {movies}; add it there")
    if len(scores) < 2:
        raise DataError(f"{ratings}: it holds {len(scores)} ratings; give at least two")

    user_ids, user_positions = torch.tensor(users).unique(return_inverse=True)
    film_ids, film_positions = torch.tensor(films).unique(return_inverse=True)
    names = sorted(set().union(*genres_of.values()))
    has_genre = [[name in genres_of[film] for name in names] for film in film_ids.tolist()]
    film_genres = torch.tensor(has_genre, dtype=torch.bool)
    return Ratings(
        user_positions, film_positions, torch.tensor(scores), user_ids, film_ids, film_genres
    )


def _find(folder: Path, stem: str) -> Path:
    for path in (folder / f"{stem}.dat", folder / f"{stem}.csv"):
        if path.is_file():
            return path
    raise DataError(f"{folder} holds no {stem}.dat or {stem}.csv; pass the folder that does")


def _read_genres(path: Path) -> dict[int, set[str]]:
    genres_of: dict[int, set[str]] = {}
    for place, (film, joined) in _records(path, ["film", "title", "genres"], ["film", "genres"]):
        genres = {genre.strip().casefold() for genre in joined.split("|")}.difference(_NO_GENRES)
        if genres_of.setdefault(_id(place, "film", film), genres) != genres:
            raise DataError(f"{place}: film {film} is listed before, with other genres; keep one")
    return genres_of


def _records(path: Path, layout: list[str], wanted: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each line's place and wanted fields. Headings, if there are any, replace the layout."""
    for count, (place, fields) in enumerate(_lines(path)):
        if count == 0 and not any(field.isdigit() for field in fields):
            layout = [_HEADINGS.get(re.sub(r"[\W_]", "", field.casefold()), "") for field in fields]
            if any(layout.count(name) != 1 for name in wanted):
                raise DataError(f"{place}: start with data, or the headings {', '.join(wanted)}")
        elif len(fields) == len(layout):
            yield place, [fields[layout.index(name)] for name in wanted]
        else:
            raise DataError(
                f"{place}: expected {len(layout)} fields and found {len(fields)}; correct that line"
            )


def _lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """The place and fields of each line that is not blank."""
    text = re.sub(r"\r\n?", "\n", unicodedata.normalize("NFKC", _text(path)))
    first = text.lstrip().partition("\n")[0]
    if "::" in first:
        reader = csv.reader(
            io.StringIO(text.replace("::", "\x1f")), delimiter="\x1f", quotechar=None
        )
    else:
        reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=first.count), strict=True)
    try:
        for fields in reader:
            if any(stripped := [field.strip() for field in fields]):
                yield f"{path}:{reader.line_num}", stripped
    except csv.Error as error:
        raise DataError(f"{path}:{reader.line_num}: {error}; check the quotes") from None


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}; make it readable") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("latin-1")  # as older MovieLens files are


def _id(place: str, name: str, text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text):
        raise DataError(f"{place}: the {name} is {text!r}; use a whole number")
    return int(text)


def _score(place: str, text: str) -> float:
    if not re.fullmatch(r"[-+]?(\d{1,6}([.,]\d*)?|\.\d+)([eE][-+]?0*\d)?", text):
        raise DataError(f"{place}: the rating is {text!r}; use a number such as 7 or 3.5")
    return float(text.replace(",", "."))
