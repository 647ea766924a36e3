"""A corpus of source code, which any machine with many packages has without a download."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import tokenizers
import torch
from torch import Tensor

from benchmarks.recipes.pretraining import Scale
from benchmarks.recipes.text import Corpus

SUFFIXES = {".py", ".pyi", ".h", ".hpp", ".cuh", ".c", ".cc", ".cpp", ".cu"}
_ONE_FILE_IN = 100  # is for validation, and one more is held out
_FILES_AT_ONCE = 2000


def read_files(folders: Iterable[Path]) -> list[str]:
    """Without duplicates, in an order that depends on the contents alone."""
    paths = (path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES)
    with ThreadPoolExecutor() as pool:
        files = set(pool.map(Path.read_bytes, filter(Path.is_file, paths)))
    ordered = sorted(files, key=lambda data: hashlib.blake2b(data).digest())
    return [data.decode(errors="replace") for data in ordered]


def encode(texts: Sequence[str], scale: Scale) -> Corpus:
    """Split by file, under a byte-level BPE that is learnt from a tenth of the training files."""
    spared = len(texts) // _ONE_FILE_IN
    if not spared:
        raise ValueError(
            f"The corpus needs {_ONE_FILE_IN} distinct files, and has {len(texts)}. Files count if "
            f"they end in {', '.join(sorted(SUFFIXES))}."
        )
    validation, held_out, train = texts[:spared], texts[spared : 2 * spared], texts[2 * spared :]
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(train[::10], scale.vocabulary, show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(learner.to_str())

    def tokens(files: Sequence[str]) -> Tensor:
        encodings = tokenizer.encode_batch_fast(files)
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        return torch.from_numpy(numpy.fromiter(ids, numpy.int32))

    def rows(files: Sequence[str]) -> Tensor:
        starts = range(0, len(files), _FILES_AT_ONCE)
        with ThreadPoolExecutor(3) as pool:  # so that one long file does not leave cores idle
            batches = (files[start : start + _FILES_AT_ONCE] for start in starts)
            ids = torch.cat(list(pool.map(tokens, batches)))
        return ids[: len(ids) // scale.length * scale.length].view(-1, scale.length)

    return Corpus(rows(train), rows(validation), rows(held_out))


def prepare(folders: Iterable[Path], scale: Scale, out: Path) -> Path:
    """The file of the encoded corpus, which is named after its text."""
    texts, digest = read_files(folders), hashlib.blake2b(digest_size=6)
    for text in texts:
        digest.update(text.encode())
    if not (path := out / f"corpus-{digest.hexdigest()}.pt").exists():
        corpus = encode(texts, scale)
        if (held := len(corpus.train)) < (needed := scale.batch * (scale.steps or 1)):
            raise ValueError(
                f"A run takes {needed * scale.length:,} tokens, and the corpus has "
                f"{held * scale.length:,} to train on."
            )
        torch.save(tuple(corpus), partial := path.with_suffix(".partial"))
        partial.replace(path)
    return path


def load(path: Path) -> Corpus:
    return Corpus(*torch.load(path, mmap=True))
