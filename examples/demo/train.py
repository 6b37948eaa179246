"""Train a tiny next-byte model on a streamed dataset, resuming from a checkpoint if there is one.

run.py starts this under torchrun. What is for the demo's counting alone is in witness.py.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import witness
from torch import nn

from streaming import StreamingDataLoader, StreamingDataset

CONTEXT = 64


def as_tensor(texts: list[str]) -> torch.Tensor:
    data = b"".join(text.encode()[:CONTEXT].ljust(CONTEXT) for text in texts)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(-1, CONTEXT).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--remote", "--cache", "--rendezvous", "--checkpoint"):
        parser.add_argument(name, required=True)
    for name in ("--batch-size", "--workers", "--checkpoint-every"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=args.rendezvous, rank=rank, world_size=ranks)

    dataset = StreamingDataset(
        remote=args.remote, local=args.cache, shuffle=True, batch_size=args.batch_size
    )
    loader = StreamingDataLoader(dataset, batch_size=args.batch_size, num_workers=args.workers)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(256, 16), nn.Linear(16, 256))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"loader": loader, "model": model, "optimizer": optimizer}

    step, checkpoint = 0, Path(args.checkpoint)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel_model = nn.parallel.DistributedDataParallel(model)
    witness.starting()
    for batch in loader:
        data = as_tensor(batch["text"])
        logits = parallel_model(data[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), data[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if rank == 0 and step % args.checkpoint_every == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({"step": step, **state}, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
        witness.trained(step, batch, loss.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
