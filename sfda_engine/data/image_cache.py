"""One set of images, decoded at most once into pixels or a frozen encoder's features."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sfda_engine import ranks
from sfda_engine.data import blank, feature_cache
from sfda_engine.data.decoding import Chunk, decode_row, report_skipped, scan
from sfda_engine.data.feature_cache import Columns
from sfda_engine.data.images import Images
from sfda_engine.data.pixel_store import PixelStore
from sfda_engine.errors import InputError
from sfda_engine.hooks.preprocessing import Preprocessing
from sfda_engine.progress import Reporter

_ENCODED_AT_ONCE = 256


@dataclass(frozen=True)
class Encoder:
    """A frozen function from decoded pixels to (n, width) features, and a digest of it.

    Its features are kept between runs only if `lasting`: if the digest covers all that it does.
    """

    key: str
    encode: Callable[[Tensor], Tensor]
    lasting: bool = True


class ImageCache:
    """Rows are positions in the listing; those of unreadable images hold nothing."""

    def __init__(self, images: Images, preprocessing: Preprocessing, reporter: Reporter) -> None:
        self.images = images
        self.preprocessing = preprocessing
        self.skipped: dict[int, str] = {}
        self._reporter = reporter
        self.contrasts = torch.zeros(len(images))
        self._digests: Tensor | None = None
        self._store: PixelStore | None = None
        self._features: tuple[str, Tensor] | None = None

    @property
    def digests(self) -> Tensor:
        """(n,) a number for each image that depends on its decoded pixels alone."""
        if self._digests is None:
            self.pixels()
        assert self._digests is not None
        return self._digests

    def readable_rows(self) -> Tensor:
        """Ordered by their pixels, so that no file name or class folder can steer training."""
        rows = self.digests.argsort(stable=True)
        return rows[~torch.isin(rows, torch.tensor(list(self.skipped), dtype=torch.long))]

    def pixels(self) -> PixelStore:
        if self._store is None:
            store, found = (
                PixelStore(len(self.images), self.preprocessing.stored_shape),
                self._unmeasured(),
            )
            skipped: dict[int, str] = {}
            for chunk in self._decode(found, skipped):
                store.put(chunk.rows, chunk.pixels)
            self._record(found, skipped)
            self._store = store
        return self._store

    def peek(self, rows: Tensor) -> Tensor:
        """A few readable rows' pixels, without decoding all the others."""
        if self._store:
            return self._store.take(rows)
        decoded = [decode_row(self.images, row, self.preprocessing) for row in rows.tolist()]
        return torch.from_numpy(np.stack(decoded))

    def features(self, encoder: Encoder) -> Tensor:
        if self._features is None or self._features[0] != encoder.key:
            self._features = encoder.key, self._cached_features(encoder)
        return self._features[1]

    def not_encoded(self, encoder: Encoder) -> int:
        """How many of the images have no cached features yet."""
        entry = self._cache_entry(encoder)
        return len(self.images) - (feature_cache.count(*entry) if entry else 0)

    def _cache_entry(self, encoder: Encoder) -> tuple[str, Tensor] | None:
        if not encoder.lasting or self.images.stamps is None:
            return None
        preprocessing = self.preprocessing.model_dump_json(exclude={"flip", "white_level", "clip"})
        return preprocessing + encoder.key, torch.from_numpy(self.images.stamps)

    def _cached_features(self, encoder: Encoder) -> Tensor:
        entry, found = self._cache_entry(encoder), self._unmeasured()
        missing = torch.ones(len(self.images), dtype=torch.bool)

        def fill(rows: Tensor, columns: Columns) -> None:
            for name, values in columns.items():
                if name not in found:
                    found[name] = values.new_zeros(len(missing), *values.shape[1:])
                found[name][rows] = values

        for rows, columns in feature_cache.load(*entry) if entry else ():
            fill(rows, columns)
            missing[rows] = False
        # Processes on other machines have other caches, and all must compute the same images.
        missing = torch.stack(ranks.gathered([missing])).any(dim=0)
        skipped = dict(self.skipped) if self._store else {}
        if self._store:
            found |= {"digests": self.digests, "contrasts": self.contrasts}
        wanted = [row for row in missing.nonzero()[:, 0].tolist() if row not in skipped]
        for chunk in self._stored(wanted) if self._store else self._decode(found, skipped, wanted):
            fill(chunk.rows, {"features": encoder.encode(chunk.pixels).cpu()})
        self._record(found, skipped)
        if entry and (new := [row for row in wanted if row not in skipped]):
            whole = len(new) == len(missing)
            columns = {name: each if whole else each[new] for name, each in found.items()}
            feature_cache.save(entry[0], entry[1][new], columns)
        return found["features"]

    def _unmeasured(self) -> Columns:
        count = len(self.images)
        return {"digests": torch.zeros(count, dtype=torch.long), "contrasts": torch.zeros(count)}

    def _stored(self, wanted: list[int]) -> Iterator[Chunk]:
        with self._reporter.task("encode", len(wanted)) as advance:
            for start in range(0, len(wanted), _ENCODED_AT_ONCE):
                rows = torch.tensor(wanted[start : start + _ENCODED_AT_ONCE])
                yield Chunk(rows, self.pixels().take(rows))
                advance(len(rows), "")

    def _decode(
        self, found: Columns, skipped: dict[int, str], only: list[int] | None = None
    ) -> Iterator[Chunk]:
        for chunk in scan(self.images, self.preprocessing, skipped, self._reporter, only):
            hashes = b"".join(hashlib.sha256(image).digest()[:8] for image in chunk.pixels.numpy())
            found["digests"][chunk.rows] = torch.frombuffer(bytearray(hashes), dtype=torch.long)
            found["contrasts"][chunk.rows] = blank.contrasts(chunk.pixels)
            yield chunk

    def _record(self, found: Columns, skipped: dict[int, str]) -> None:
        if self._digests is None:
            self._digests, self.contrasts, self.skipped = (
                found["digests"],
                found["contrasts"],
                skipped,
            )
            report_skipped(self.images, skipped, self._reporter)
        elif not found["digests"].equal(self._digests):
            raise InputError(f"the images in {self.images.origin} changed during the run.")


@dataclass(frozen=True)
class Domain:
    """Some rows of a cache, and the labels that training may see: (n,) or (n, classes)."""

    cache: ImageCache
    rows: Tensor
    labels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, chosen: Tensor) -> Domain:
        labels = None if self.labels is None else self.labels[chosen]
        return Domain(self.cache, self.rows[chosen], labels)

    def blank(self) -> Tensor:
        """(n,) which images show next to nothing."""
        return blank.are_blank(self.cache.contrasts[self.rows])

    def sample(self, count: int) -> Tensor:
        """The positions of up to `count` images, none of them blank or a copy of another."""
        digests = self.cache.digests[self.rows]
        # Rows are in the order of their digests, so copies stand together.
        first = torch.cat([torch.tensor([True]), digests[1:] != digests[:-1]])
        return (first & ~self.blank()).nonzero()[:count, 0]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.cache.digests[self.rows].numpy().tobytes())
        if self.labels is not None:
            digest.update(self.labels.contiguous().numpy().tobytes())
        return digest.hexdigest()
