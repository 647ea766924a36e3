"""Writes a release's missing files, with that release's own code. None is ever written again.

    git archive RELEASE lightning_sp24 callbacks | tar -x -C FOLDER
    PYTHONPATH=FOLDER:. python -P -m tests.released.freeze RELEASE

Use the oldest supported torch and trainers, whose files the newer ones can read.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import lightning
import peft
import torch
import transformers
from lightning.pytorch.cli import LightningCLI
from torch import nn
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import lightning_sp24
from tests.released import cases, interface, runs

UNREAD_BY_A_RESUME = "training_args.bin", "rng_state.pth", "generation_config.json"
CLI_OPTIONS = {
    "trainer": {
        "accelerator": "cpu",
        "max_steps": runs.STEPS,
        "logger": False,
        "enable_checkpointing": False,
        "callbacks": {
            "class_path": "lightning_sp24.Sparse24Callback",
            "init_args": {
                "layers": ["*.mlp.*"],
                "pattern": "rowwise",
                "schedule": [
                    {"start": 2, "masked_decay": 0.05},
                    {"start": 0.5, "gradient": "dense"},
                ],
            },
        },
    }
}


def freeze_run(case, folder):
    folder.mkdir()
    ends = {}
    for trainer in case.trainers:
        torch.manual_seed(0)
        model = case.build()
        runs.TRAINERS[trainer](model, case.options, folder, save_at=case.saved_after)
        ends[trainer] = model.state_dict()
    torch.save(ends, folder / "final_weights.pt")
    for name in UNREAD_BY_A_RESUME:
        (folder / f"checkpoint-{case.saved_after}" / name).unlink(missing_ok=True)


def freeze_tensors(path):
    dense = runs.values(10, 14, offset=1).bfloat16()
    tensors = [
        lightning_sp24.sparsify24(dense),
        lightning_sp24.sparsify24(dense).t(),
        lightning_sp24.sparsify24(dense.view(2, 5, 14), "largest_abs_notranspose"),
    ]
    torch.save([(tensor, tensor.to_dense(), tensor.mask()) for tensor in tensors], path)


def freeze_packed_file(build, path):
    lightning_sp24.save_packed(cases.pruned(build).bfloat16(), path)


def mixture(width=8):
    """A bare block, since a pickle of a whole transformers model is tied to its version."""
    sizes = cases.ROUTING | {"hidden_size": width, "intermediate_size": width}
    block = MixtralSparseMoeBlock(transformers.MixtralConfig(**sizes | {"num_local_experts": 2}))
    return runs.Model(nn.Sequential(nn.Flatten(0, -2), nn.Unflatten(0, (-1, 16)), block))


def converted(path, build=runs.Model, **options):
    lightning_sp24.convert(model := build(), **options)
    torch.save(model, path)


def switched_off(path):
    model = runs.Model()
    model.mlp[0] = lightning_sp24.Sparse24Linear.from_dense(model.mlp[0])
    lightning_sp24.set_sparsity(model, False)
    torch.save(model, path)


def dense_fp8(path):
    model = runs.Model(nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 8)))
    lightning_sp24.convert(model, ["mlp.0"], fp8="all")  # which leaves mlp.1 dense, in FP8
    torch.save(model, path)


def adapted():
    lightning_sp24.convert(model := runs.Model())
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))
    return runs.filled(model)  # a new adapter adds only zeros


def swapped(path):
    from lightning_sp24.compat import torchao

    model = runs.Model(runs.GatedMlp())
    classes = {"mlp.up": torchao.SemiSparseLinear, "mlp.down": torchao.SemiSparseActivationLinear}
    torchao.swap_linear_with_semi_sparse_linear(model, classes)
    torch.save(model, path)


def in_a_run(path, step, build=runs.Model, **options):
    class Pickler(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == step:
                torch.save(module.model, path)

    runs.fit(build(), [lightning_sp24.Sparse24Callback(**options), Pickler()])


PICKLERS = {
    "converted": converted,
    "converted_fp8": partial(converted, fp8=True, pattern="rowwise", gradient="dense"),
    "converted_activation": partial(converted, layers={"mlp.0": "weight", "mlp.2": "activation"}),
    "switched_off": switched_off,
    "dense_fp8": dense_fp8,
    "fused": partial(converted, build=runs.Classifier),
    "converted_experts": partial(converted, build=mixture),
    "adapter": lambda path: torch.save(adapted(), path),
    "torchao": swapped,
    "calibrating": partial(in_a_run, step=2, recipe="prune"),
    "calibrating_hooked": partial(in_a_run, step=2, build=runs.Classifier, recipe="prune"),
    "mid_run": partial(in_a_run, step=10, recipe="prune"),
    "mid_sparse": partial(in_a_run, step=10, build=runs.Classifier, recipe="sparse"),
    "mid_speedup": partial(in_a_run, step=14, build=runs.Classifier, recipe="speedup"),
    "mid_teacher": partial(in_a_run, step=10, build=runs.Classifier, recipe="prune", distill=True),
    "mid_experts": partial(in_a_run, step=10, build=mixture, recipe="sparse"),
}


def freeze_model(path):
    PICKLERS[path.stem](path)
    end = runs.train_in_a_loop(torch.load(path, weights_only=False))
    torch.save(end, path.with_suffix(".end"))


def freeze_merge_guard(path):
    torch.save(vars(adapted().mlp[0])["merge"].func, path)


def freeze_packed_layers(path):
    report = lightning_sp24.convert(model := runs.Model().bfloat16())
    packing = lightning_sp24.pack_for_inference(model)
    output = model.mlp(runs.values(5, 8).bfloat16()).detach()
    torch.save((model, output, report, packing, cases.MOVING), path)


def freeze_packed_experts(path):
    block = mixture(width=64).mlp[2].bfloat16()
    for stack in block.experts.parameters():
        stack.data[..., ::2] = 0
    lightning_sp24.pack_for_inference(block)
    torch.save((block, block(runs.values(1, 5, 64).bfloat16()).detach()), path)


def freeze_reports(path):
    reports = interface.reports()
    torch.save((reports, {name: interface.read(name, reports[name]) for name in reports}), path)


def freeze_callbacks(path):
    options = {"recipe": "sparse", "layers": ["*mlp.0"], "log_every_n_steps": 5}
    fits = runs.fit_lightning, runs.fit_huggingface
    callbacks = [fit(runs.Model(), options, ".") for fit in fits]
    torch.save([(callback, dict(callback.stats)) for callback in callbacks], path)


def freeze_cli(path):
    sys.argv = ["train"]
    cli = LightningCLI(runs.Module, args={"subcommand": "fit", "fit": CLI_OPTIONS})
    torch.save(cli.model.state_dict(), path)


def freeze_interface(path):
    path.write_text(json.dumps(interface.describe(), indent=1) + "\n")


OTHER_FILES = {
    "6c134ae": {
        "merge_guard.pt": freeze_merge_guard,
        "packed.pt": freeze_packed_layers,
        "callbacks.pt": freeze_callbacks,
        "config.end": freeze_cli,
    },
    "a07f2ff": {
        "packed.pt": freeze_packed_layers,
        "packed_experts.pt": freeze_packed_experts,
        "reports.pt": freeze_reports,
        "callbacks.pt": freeze_callbacks,
        "interface.json": freeze_interface,
    },
}


def writers(release):
    """Each file or folder of a release, with the function that writes it."""
    for name, case in cases.CHECKPOINTS[release].items():
        yield name, partial(freeze_run, case)
    for name, build in cases.PACKED_FILES.get(release, {}).items():
        yield f"{name}.sp24.safetensors", partial(freeze_packed_file, build)
    for name in cases.PICKLED_MODELS.get(release, ()):
        yield f"{name}.pt", freeze_model
    if release in cases.TENSORS:
        yield "tensors.pt", freeze_tensors
    yield from OTHER_FILES.get(release, {}).items()


def main(release):
    folder = cases.FOLDER / release
    folder.mkdir(exist_ok=True)
    os.chdir(folder)  # so that no path is stored
    for name, write in writers(release):
        if not Path(name).exists():
            torch.manual_seed(0)
            write(Path(name))


if __name__ == "__main__":
    main(sys.argv[1])
