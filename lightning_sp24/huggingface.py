"""Importing this lets transformers' `from_pretrained` load the folders that `save_packed` writes.

transformers loads the ordinary tensors, and never sees the 2:4 weights. Those are read afterwards
and packed, a module at a time. The model is then as `pack_for_inference` would have left it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lightning_sp24.internals import huggingface
from lightning_sp24.serving.packed_file import Packer
from lightning_sp24.serving.packed_folder import METHOD
from lightning_sp24.serving.packed_format import FILE_NAME, Reader

__all__: list[str] = []
_ROOM = "sp24_room"
"""A buffer as large as a module's 2:4 weights, by which `device_map` measures and places them."""


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """The `quantization_config` of a packed folder. `file` names its weights, or their shards."""

    def __init__(self, file: str = FILE_NAME, **_: object) -> None:
        self.quant_method, self.file = METHOD, file  # type: ignore[assignment]


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    quantization_config: PackedConfig
    is_trainable = True
    requires_calibration = True  # so that transformers never hands it a dense model

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        places = set(map(str, device_map.values() if isinstance(device_map, dict) else ()))
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "A packed model cannot be offloaded, and this device_map puts parts of it on "
                f"{' and '.join(sorted(places))}. Give it more GPU memory, or only the CPU."
            )

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Name the real weights. This is the hook that gets the configuration before they open."""
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError("A packed model cannot be sharded. Spread it with device_map='auto'.")
        config.transformers_weights = self.quantization_config.file
        return config

    update_tp_plan = update_attn_implementation  # that hook in transformers 5.17

    def update_weight_conversions(self, *_: object) -> list[Any]:
        """Rename and convert nothing, as the file has the tensors as the model holds them."""
        return []

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        with torch.device("cpu"):
            file = Reader(Path(options["checkpoint_files"][0]).parent)
        self._packer = Packer(model, file)
        self._withheld: dict[nn.Module, dict[str, str]] = defaultdict(dict)
        for source, module, attribute in _find(model, file, file.matrices):
            if module not in self._packer.decisions:
                raise ValueError(f"{file.path} has {source} packed, and it is no linear layer's.")
            self._withheld[module][attribute] = source
        for module, sources in self._withheld.items():
            for attribute in sources:  # as a plain attribute, it is initialised at no cost
                vars(module)[attribute] = module._parameters[attribute]
                module._parameters[attribute] = None  # which keeps its place in their order
            size = sum(map(file.stored_bytes, sources.values()))
            module.register_buffer(_ROOM, torch.empty(size, dtype=torch.uint8), persistent=False)
        unread = {r":\w+$", *(f"{re.escape(name)}$" for name in file.derived)}
        huggingface.ignore_on_load(model, unread)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        file = self._packer.file
        kept_in_fp32 = huggingface.kept_in_fp32(model, [model.dtype])
        for module, sources in self._withheld.items():
            device = module.get_buffer(_ROOM).device
            delattr(module, _ROOM)
            for attribute, source in sources.items():
                blank = vars(module).pop(attribute)
                is_wide = any(f".{part}." in f".{source}." for part in kept_in_fp32)
                dtype = torch.float32 if is_wide else blank.dtype
                with torch.inference_mode(False):
                    values = file.read(source, device).to(dtype).contiguous()
                    setattr(module, attribute, nn.Parameter(values, blank.requires_grad))
            self._packer.pack(module, sources.values())
            huggingface.follow_class(module)
        # transformers ties only what the configuration does, and leaves the rest random.
        for alias, module, attribute in _find(model, file, file.aliases):
            if (source := file.aliases[alias]) not in file.matrices:
                getattr(module, attribute).detach().copy_(file.read(source))
        self._packer.finish()
        self.remove_quantization_config(model)

    def is_serializable(self) -> bool:
        return True


def _find(model: Any, file: Reader, names: Iterable[str]) -> list[tuple[str, nn.Module, str]]:
    """Those of the file's names that the model has, each with its module and attribute there.

    As always in transformers, the model may have a head that the saved one lacked, or the reverse.
    """
    modules, prefix = dict(model.named_modules(remove_duplicate=False)), model.base_model_prefix
    found = []
    for name in names:
        for candidate in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")):
            path, _, attribute = candidate.rpartition(".")
            if (tensor := getattr(modules.get(path), attribute, None)) is not None:
                if tensor.shape != (shape := file.shapes[file.aliases.get(name, name)]):
                    raise ValueError(
                        f"{name} is {shape} in {file.path}, and {tuple(tensor.shape)} in the "
                        "model. Load it with the configuration that it was saved with."
                    )
                found.append((name, modules[path], attribute))
                break
    return found
