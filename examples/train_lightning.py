"""Classify images with Lightning's Trainer. The dataset has the columns `image` and `label`.

    python examples/train_lightning.py --remote s3://bucket/images --out run --devices 2

Run it again, and it goes on from the checkpoint.
"""

import argparse
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from streaming import StreamingDataLoader, StreamingDataset

SIZE, MARGIN = 32, 4


def augment(sample: dict, rng: np.random.Generator) -> dict:
    """`rng` depends on the epoch and the sample, so a resumed run crops and flips the same way."""
    pixels = np.asarray(sample["image"].convert("RGB").resize((SIZE + MARGIN, SIZE + MARGIN)))
    top, left = rng.integers(MARGIN + 1, size=2)
    pixels = pixels[top : top + SIZE, left : left + SIZE]
    if rng.random() < 0.5:
        pixels = pixels[:, ::-1]
    return {"image": pixels.transpose(2, 0, 1).astype(np.float32) / 255, "label": sample["label"]}


class Classifier(L.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, classes),
        )

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch["image"]), batch["label"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.003)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--remote", help="the dataset's URL or folder")
    parser.add_argument("--local", help="each node's cache")
    parser.add_argument("--out", type=Path, required=True, help="a folder all nodes can see")
    parser.add_argument("--checkpoint-every", type=int, default=100, help="steps")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32, help="per device")
    parser.add_argument("--workers", type=int, default=2, help="per device")
    parser.add_argument("--devices", type=int, default=1, help="per node")
    parser.add_argument("--classes", type=int, default=10)
    args = parser.parse_args()

    L.seed_everything(0)
    dataset = StreamingDataset(remote=args.remote, local=args.local, shuffle=True)
    dataset = dataset.map(augment, with_rng=True)
    loader = StreamingDataLoader(dataset, args.batch_size, num_workers=args.workers)
    saver = ModelCheckpoint(
        args.out, "latest", every_n_train_steps=args.checkpoint_every, enable_version_counter=False
    )
    trainer = L.Trainer(devices=args.devices, max_epochs=args.epochs, callbacks=saver, logger=False)
    latest = args.out / "latest.ckpt"
    trainer.fit(Classifier(args.classes), loader, ckpt_path=latest if latest.exists() else None)


if __name__ == "__main__":
    main()
