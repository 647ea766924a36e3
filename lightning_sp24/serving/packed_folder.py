"""A transformers model folder around a packed file or its shards."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from lightning_sp24 import atomic
from lightning_sp24.conversion.structure import adapted_layer
from lightning_sp24.internals import huggingface
from lightning_sp24.serving.packed_format import FILE_NAME, LIST_SUFFIX, Contents

METHOD = "lightning_sp24"
"""The `quant_method` in the folder's configuration."""
SHARD_BYTES = 4 * 10**9
"""A shard ends with the tensor that takes it to this size."""

# transformers only warns of a method that it does not know, and would go on with random weights.
# But it raises for a file name like this one, and quotes it. Our quantizer puts the real one there.
_NO_FILE = "a packed 2:4 model, which loads after `import lightning_sp24.huggingface`"
_ORDINARY_WEIGHTS = "model.safetensors*", "pytorch_model.bin*"
_CARD = """\
---
library_name: transformers
tags:
- lightning_sp24
---

# A 2:4 sparse {kind}

Two of every four weights in its pruned layers are zero, and are not stored. Loading it needs the
lightning_sp24 package, and running it fast needs an NVIDIA GPU with sparse tensor cores.

```python
import lightning_sp24.huggingface
from transformers import {kind}

model = {kind}.from_pretrained("path/to/this/folder", device_map="auto")
```

After `lightning_sp24.restore(model)`, `save_pretrained` writes a model that any runtime loads.
"""


def write(model: Any, folder: Path, files: Iterable[Contents]) -> None:
    """Write the weights, the configurations and a model card. Other files stay as they are."""
    if not huggingface.is_pretrained_model(model):
        raise ValueError(
            f"{folder} is a folder, which only a transformers model can be saved as, and not a "
            f"{type(model).__name__}. Name a file."
        )
    if any(map(adapted_layer, model.modules())):
        raise ValueError("A packed folder cannot hold adapters. Merge or unload them first.")
    if ordinary := [path.name for pattern in _ORDINARY_WEIGHTS for path in folder.glob(pattern)]:
        raise FileExistsError(
            f"{folder} holds {ordinary[0]}, which would no longer load. Name another folder."
        )
    with atomic.replacing(folder / "config.json") as config_file:  # which is replaced last
        scratch = config_file.parent
        config = _write_settings(model, scratch)
        config["quantization_config"] = {"quant_method": METHOD, "file": _write_all(files, scratch)}
        config["transformers_weights"] = _NO_FILE
        config_file.write_text(json.dumps(config, indent=2) + "\n")
        if not (folder / "README.md").exists():
            (scratch / "README.md").write_text(_CARD.format(kind=type(model).__name__))
        names = {path.name for path in scratch.iterdir()} - {config_file.name}
        for name in names:
            (scratch / name).replace(folder / name)
        for earlier in folder.glob("model.sp24*.safetensors*"):
            if earlier.name not in names:
                earlier.unlink()


def _write_settings(model: Any, folder: Path) -> dict[str, object]:
    """Write what `save_pretrained` puts beside the weights, and return the configuration."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if model.is_remote_code():
        custom_object_save(model, folder, config)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    config.save_pretrained(folder)
    return json.loads((folder / "config.json").read_bytes())


def _write_all(files: Iterable[Contents], folder: Path) -> str:
    """Write one packed file, or shards and their list, and return the name to open them by."""
    checksums, places = {}, dict[str, str]()
    for number, file in enumerate(files, 1):
        shard = f"model.sp24-{number:05}.safetensors"
        checksums[shard] = file.write(folder / shard)
        places |= dict.fromkeys(file.tensors, shard)
        file.tensors.clear()  # before the next file's are made
    if len(checksums) == 1:
        (folder / shard).rename(folder / FILE_NAME)
        return FILE_NAME
    listed = {"metadata": {"index_crc32": checksums}, "weight_map": places}
    (folder / (FILE_NAME + LIST_SUFFIX)).write_text(json.dumps(listed, indent=2) + "\n")
    return FILE_NAME + LIST_SUFFIX


def forget_folder(model: nn.Module) -> None:
    """Drop the configuration's mention of packed files, as `save_pretrained` writes dense ones."""
    for module in filter(huggingface.is_pretrained_model, model.modules()):
        settings = vars(module.config)
        if dict(settings.get("quantization_config") or {}).get("quant_method") == METHOD:
            del settings["quantization_config"]
            settings.pop("transformers_weights", None)
