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
_ONE_FILE_IN_BPE = 25  # of the training files is what the tokenizer learns from
_FILES_AT_ONCE, _BATCHES_AT_ONCE = 1000, 3


def read_files(folders: Iterable[Path]) -> list[str]:
    """Without duplicates, in an order that depends on the contents alone."""
    paths = (path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES)
    with ThreadPoolExecutor() as pool:
        files = set(pool.map(Path.read_bytes, filter(Path.is_file, paths)))
    ordered = sorted(files, key=lambda data: hashlib.blake2b(data).digest())
    return [data.decode(errors="replace") for data in ordered]


def encode(texts: Sequence[str], scale: Scale) -> Corpus:
    """Split by file, under a byte-level BPE, with no more training rows than one run takes."""
    spared = len(texts) // _ONE_FILE_IN
    if not spared:
        raise ValueError(
            f"The corpus needs {_ONE_FILE_IN} distinct files, and has {len(texts)}. Files count if "
            f"they end in {', '.join(sorted(SUFFIXES))}. Add folders with --sources."
        )
    validation, held_out, train = texts[:spared], texts[spared : 2 * spared], texts[2 * spared :]
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(train[::_ONE_FILE_IN_BPE], scale.vocabulary, show_progress=False)
    tokenizer = tokenizers.Tokenizer.from_str(learner.to_str())

    def tokens(files: Sequence[str]) -> Tensor:
        encodings = tokenizer.encode_batch_fast(files)
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        return torch.from_numpy(numpy.fromiter(ids, numpy.int32))

    needed = scale.batch * (scale.steps or 1)

    def rows(files: Sequence[str]) -> Tensor:
        starts, parts = range(0, len(files), _FILES_AT_ONCE), []
        # Several batches at once, so that one long file does not leave cores idle.
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            for part in pool.map(tokens, (files[at : at + _FILES_AT_ONCE] for at in starts)):
                parts.append(part)
                if sum(map(len, parts)) >= needed * scale.length:
                    pool.shutdown(cancel_futures=True)
                    break
        ids = torch.cat(parts)
        count = min(len(ids) // scale.length, needed)
        return ids[: count * scale.length].view(-1, scale.length)

    corpus = Corpus(rows(train), rows(validation), rows(held_out))
    if len(corpus.train) < needed:
        raise ValueError(
            f"A run takes {needed * scale.length:,} tokens, and the corpus has "
            f"{corpus.train.numel():,} to train on. Add folders of code with --sources."
        )
    return corpus


def prepare(folders: Sequence[Path], scale: Scale, out: Path) -> Path:
    """The file of the encoded corpus. It is named after its text, which is read only once."""
    request = repr((sorted(folder.resolve() for folder in folders), scale))
    kept = out / f"corpus-of-{_digest([request])}"
    if path := next(kept.glob("*.pt"), None):
        return path
    texts = read_files(folders)
    corpus, path = encode(texts, scale), kept / f"{_digest(texts)}.pt"
    kept.mkdir(parents=True, exist_ok=True)
    torch.save(tuple(corpus), partial := path.with_suffix(".partial"))
    return partial.replace(path)


def load(path: Path) -> Corpus:
    return Corpus(*torch.load(path, mmap=True))


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for text in texts:
        digest.update(text.encode())
    return digest.hexdigest()
