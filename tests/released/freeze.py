"""Writes a release's files, with that release's own code. Frozen files are never written again.

    git archive RELEASE lightning_sp24 callbacks | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:. python -P -m tests.released.freeze RELEASE

Use the oldest supported torch and trainers, whose files the newer ones can read.
"""

import json
import os
import sys
from pathlib import Path

import lightning
import peft
import torch
from lightning.pytorch.cli import LightningCLI

import lightning_sp24
from tests.released import interface, runs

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


def freeze_runs(release):
    for name, (options, step) in runs.CASES[release].items():
        Path(name).mkdir()
        ends = {}
        for trainer, fit in runs.TRAINERS.items():
            torch.manual_seed(0)
            ends[trainer] = fit(options, name, save_at=step).state_dict()
        torch.save(ends, f"{name}/final_weights.pt")
        Path(name, f"checkpoint-{step}/training_args.bin").unlink()  # which resuming never reads


def freeze_tensors():
    dense = runs.values(10, 14, offset=1).bfloat16()
    tensors = [
        lightning_sp24.sparsify24(dense),
        lightning_sp24.sparsify24(dense).t(),
        lightning_sp24.sparsify24(dense.view(2, 5, 14), "largest_abs_notranspose"),
    ]
    torch.save([(it, it.to_dense(), it.mask()) for it in tensors], "tensors.pt")


def freeze_models():
    def save(name, model):
        torch.save(model, f"{name}.pt")
        torch.save(
            runs.train_in_a_loop(torch.load(f"{name}.pt", weights_only=False)), f"{name}.end"
        )

    for name, options in {
        "converted": {},
        "converted_fp8": {"fp8": True, "pattern": "rowwise", "gradient": "dense"},
        "converted_activation": {"layers": {"mlp.0": "weight", "mlp.2": "activation"}},
    }.items():
        lightning_sp24.convert(model := runs.Model(), **options)
        save(name, model)

    model = runs.Model()
    model.mlp[0] = lightning_sp24.Sparse24Linear.from_dense(model.mlp[0])
    lightning_sp24.set_sparsity(model, False)
    save("switched_off", model)

    class Pickler(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step in (2, 10):
                torch.save(
                    module.model, f"{'calibrating' if trainer.global_step == 2 else 'mid_run'}.pt"
                )

    callback = lightning_sp24.Sparse24Callback(recipe="prune")
    options = CLI_OPTIONS["trainer"] | {"callbacks": [callback, Pickler()]}
    lightning.Trainer(**options).fit(runs.Module())
    for name in ("calibrating", "mid_run"):
        model = torch.load(f"{name}.pt", weights_only=False)
        torch.save(runs.train_in_a_loop(model), f"{name}.end")

    lightning_sp24.convert(model := runs.Model())
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"]), model)
    torch.save(vars(model.mlp[0])["merge"].func, "merge_guard.pt")

    report = lightning_sp24.convert(model := runs.Model().bfloat16())
    packing = lightning_sp24.pack_for_inference(model)
    output = model.mlp(runs.values(5, 8).bfloat16()).detach()
    torch.save((model, output, report, packing, runs.MOVING), "packed.pt")


def freeze_cli():
    sys.argv = ["train"]
    cli = LightningCLI(runs.Module, args={"subcommand": "fit", "fit": CLI_OPTIONS})
    torch.save(cli.model.state_dict(), "config.end")


def main(release):
    folder = Path(__file__).resolve().parent / release
    folder.mkdir()

    os.chdir(folder)  # so that no path is stored
    freeze_runs(release)
    freeze_tensors()
    if release == list(runs.CASES)[-1]:
        freeze_models()
        freeze_cli()
        Path("interface.json").write_text(json.dumps(interface.describe(), indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
