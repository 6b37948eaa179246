"""Runs examples/train_ddp.py, and notes each step's sample ids and gradient.

WITNESS is a JSON list of runs, which share one launch: each has a `folder`, the `args` that it
overrides, and perhaps `kill`, the rank and the step of this run at which that rank dies, once.
"""

import argparse
import json
import os
import runpy
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_ddp.py"))
example = example["main"].__globals__
train, compute_loss = example["train"], example["compute_loss"]


def witness(run, args, device):
    folder, rank, batches = Path(run["folder"]), dist.get_rank(), []

    def noting_loss(model, batch, device):
        loss = compute_loss(model, batch, device)
        batches.append((batch["id"].tolist(), loss.item(), model.require_backward_grad_sync))
        return loss

    def before_step(optimizer, *_):
        parameters = optimizer.param_groups[0]["params"]
        step = 1 + int(optimizer.state.get(parameters[0], {}).get("step", 0))
        if run.get("kill") == [rank, step] and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        ids, losses, synced = zip(*batches, strict=True)
        note = {"step": step, "ids": ids, "losses": losses, "synced": synced}
        if step == 1:
            note["gradient"] = torch.cat([p.grad.flatten() for p in parameters]).tolist()
        attempt = f"{dist.get_world_size()}-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        with (folder / f"{attempt}.{rank}.jsonl").open("a") as file:
            file.write(json.dumps(note) + "\n")
        batches.clear()

    example["compute_loss"] = noting_loss
    changes = run["args"] | {"checkpoint": folder / "run.pt", "cache": str(folder / "cache")}
    with register_optimizer_step_pre_hook(before_step):
        train(argparse.Namespace(**vars(args) | changes), device)


example["train"] = lambda *args: [witness(run, *args) for run in json.loads(os.environ["WITNESS"])]
example["main"]()
