"""One set of images, decoded at most once into pixels or a frozen encoder's features."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sfda_engine import ranks
from sfda_engine.data import blank, feature_cache
from sfda_engine.data.decoding import Chunk, attempt, decode, report_skipped, scan
from sfda_engine.data.images import Images
from sfda_engine.data.pixel_store import PixelStore
from sfda_engine.data.preprocessing import Preprocessing
from sfda_engine.errors import InputError
from sfda_engine.progress import Reporter


@dataclass(frozen=True)
class Encoder:
    """A frozen function from decoded pixels to (n, width) features, and a digest of it.

    Its features are kept between runs only if `lasting`: if the digest covers all that it does.
    """

    key: str
    encode: Callable[[Tensor], Tensor]
    lasting: bool = True


class Bank:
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
            side = self.preprocessing.stored_size
            store = PixelStore(len(self.images), (side, side, self.preprocessing.channels))
            for chunk in self._decode():
                store.put(chunk.rows, chunk.pixels)
            self._store = store
        return self._store

    def peek(self, rows: Tensor) -> Tensor:
        """A few readable rows' pixels, without decoding all the others."""
        if self._store:
            return self._store.take(rows)
        pictures = map(self.images.get, rows.tolist())
        return torch.from_numpy(np.stack([decode(each, self.preprocessing) for each in pictures]))

    def features(self, encoder: Encoder) -> Tensor:
        if self._features is None or self._features[0] != encoder.key:
            self._features = encoder.key, self._cached_features(encoder)
        return self._features[1]

    def has_features(self, encoder: Encoder) -> bool:
        key = self._cache_key(encoder)
        return key is not None and feature_cache.holds(key)

    def _cache_key(self, encoder: Encoder) -> tuple[str, ...] | None:
        files = self.images.files_key if encoder.lasting else None
        preprocessing = self.preprocessing.model_dump_json(exclude={"flip"})
        return (files, preprocessing, encoder.key) if files else None

    def _cached_features(self, encoder: Encoder) -> Tensor:
        key = self._cache_key(encoder)
        entry = feature_cache.load(key) if key else None
        # A read may have failed only for a moment.
        good = entry and all(
            isinstance(attempt(self.images, row, self.preprocessing), str) for row in entry.skipped
        )
        if all(ranks.gathered([good])) and entry:
            self._record(entry.digests, entry.skipped)
            self.contrasts = entry.contrasts
            return entry.features
        features = None
        for chunk in self._stored() if self._store else self._decode():
            encoded = encoder.encode(chunk.pixels).cpu()
            if features is None:
                features = torch.zeros(len(self.images), encoded.shape[1])
            features[chunk.rows] = encoded
        assert features is not None
        if key:
            entry = feature_cache.Entry(features, self.digests, self.contrasts, self.skipped)
            feature_cache.save(key, entry)
        return features

    def _stored(self) -> Iterator[Chunk]:
        readable = self.readable_rows().sort().values
        with self._reporter.task("encode", len(readable)) as advance:
            for rows in readable.split(256):
                yield Chunk(rows, self.pixels().take(rows))
                advance(len(rows), "")

    def _decode(self) -> Iterator[Chunk]:
        digests = torch.zeros(len(self.images), dtype=torch.long)
        skipped: dict[int, str] = {}
        for chunk in scan(self.images, self.preprocessing, skipped, self._reporter):
            hashes = b"".join(hashlib.sha256(image).digest()[:8] for image in chunk.pixels.numpy())
            digests[chunk.rows] = torch.frombuffer(bytearray(hashes), dtype=torch.long)
            self.contrasts[chunk.rows] = blank.contrasts(chunk.pixels)
            yield chunk
        self._record(digests, skipped)

    def _record(self, digests: Tensor, skipped: dict[int, str]) -> None:
        if self._digests is None:
            self._digests, self.skipped = digests, skipped
            report_skipped(self.images, skipped, self._reporter)
        elif not digests.equal(self._digests):
            raise InputError(f"the images in {self.images.origin} changed during the run.")


@dataclass(frozen=True)
class Domain:
    """Some rows of a bank, and the labels that training may see: (n,) or (n, classes)."""

    bank: Bank
    rows: Tensor
    labels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, chosen: Tensor) -> "Domain":
        labels = None if self.labels is None else self.labels[chosen]
        return Domain(self.bank, self.rows[chosen], labels)

    def blank(self) -> Tensor:
        """(n,) which images show next to nothing."""
        return blank.are_blank(self.bank.contrasts[self.rows])

    def sample(self, count: int) -> Tensor:
        """The positions of up to `count` images, none of them blank or a copy of another."""
        digests = self.bank.digests[self.rows]
        # Rows are in the order of their digests, so copies stand together.
        first = torch.cat([torch.tensor([True]), digests[1:] != digests[:-1]])
        return (first & ~self.blank()).nonzero()[:count, 0]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.bank.digests[self.rows].numpy().tobytes())
        if self.labels is not None:
            digest.update(self.labels.contiguous().numpy().tobytes())
        return digest.hexdigest()
