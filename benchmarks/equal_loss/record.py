"""Finished measurements, kept in one file that can be carried to another machine."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.recipes.pretraining import Pretraining


class Record:
    def __init__(self, path: Path, label: str = "") -> None:
        """`label` names the package's version. Settings without the callback serve every label."""
        self._path, self._label = path, label

    def key(self, setting: Pretraining, *conditions: object) -> str:
        label = "" if setting.options is None else self._label
        return json.dumps([label, *conditions, asdict(setting)], sort_keys=True)

    def get(self, key: str) -> Any:
        return self._read().get(key)

    def put(self, key: str, value: object) -> None:
        partial = self._path.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(self._read() | {key: value}, indent=1))
        partial.replace(self._path)

    def check_corpus(self, corpus: Path) -> None:
        """Losses on different texts cannot be compared, so a record is for one corpus."""
        if (recorded := self.get("corpus")) not in (None, corpus.stem):
            raise ValueError(
                f"{self._path} has runs on the corpus {recorded}, and these sources give "
                f"{corpus.stem}. Pass the same --sources, or another --record."
            )
        self.put("corpus", corpus.stem)

    def _read(self) -> dict[str, Any]:
        return json.loads(self._path.read_text()) if self._path.exists() else {}
