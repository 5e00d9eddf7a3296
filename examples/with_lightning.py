"""Lightning trains a model whose embeddings are tables, and brings back its best epoch.

shardwell up &
python examples/with_lightning.py --url http://127.0.0.1:8470 [--ranks 2]
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from ratings import Recommender, made_up_ratings
from torch.utils.data import DataLoader, DistributedSampler

import shardwell as sw
import shardwell.torch as swt
from shardwell.torch.lightning import TableCheckpoints

TRAINING, HELD_OUT = made_up_ratings()


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def train_dataloader(self):
        # Lightning cannot add this sampler to a loader that is inside a Prefetcher.
        sampler = DistributedSampler(TRAINING, self.trainer.world_size, self.global_rank)
        return swt.Prefetcher(DataLoader(TRAINING, 128, sampler=sampler))

    def val_dataloader(self):
        return DataLoader(HELD_OUT, 1024)

    def training_step(self, batch):
        return self.model(*batch)

    def validation_step(self, batch):
        self.log("loss", self.model(*batch), sync_dist=True)

    def configure_optimizers(self):
        return swt.TableOptimizer(self, torch.optim.Adam(self.parameters(), 0.01))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", required=True)
parser.add_argument("--ranks", type=int, default=1)
parser.add_argument("--folder", default="lightning-run")
options = parser.parse_args()

with sw.connect_sync(options.url) as ps:
    model = swt.offload(Recommender(), ps, optimizer=sw.AdaGrad(lr=0.2), prefix="lightning.")
    trainer = lightning.Trainer(
        devices=options.ranks,
        max_epochs=4,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        accumulate_grad_batches=2,
        callbacks=[ModelCheckpoint(options.folder, monitor="loss"), TableCheckpoints(ps)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Task(model))
    (best,) = trainer.validate(ckpt_path="best", verbose=False)
    trainer.print("held-out loss:", best["loss"])
