"""Accelerate trains a model whose embeddings are tables, and keeps its last two checkpoints.

shardwell up &
accelerate launch examples/with_accelerate.py --url http://127.0.0.1:8470
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from ratings import Recommender, made_up_ratings
from torch.utils.data import DataLoader

import shardwell as sw
import shardwell.torch as swt
from shardwell.torch.accelerate import include_tables

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", required=True)
parser.add_argument("--folder", default="accelerate-run")
options = parser.parse_args()

training, held_out = made_up_ratings()
project = ProjectConfiguration(options.folder, automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(
    mixed_precision="bf16", gradient_accumulation_steps=2, project_config=project
)

with sw.connect_sync(options.url) as ps:
    model = swt.offload(Recommender(), ps, optimizer=sw.AdaGrad(lr=0.2), prefix="accelerate.")
    optimizer = swt.TableOptimizer(model, torch.optim.Adam(model.parameters(), 0.01))
    model, optimizer, loader = accelerator.prepare(
        model, optimizer, DataLoader(training, 128, shuffle=True)
    )
    include_tables(accelerator, ps)
    for _ in range(4):
        for batch in swt.Prefetcher(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state()

    accelerator.wait_for_everyone()
    accelerator.load_state()  # the newest, with its rows
    with torch.no_grad():
        loss = model(*(each.to(accelerator.device) for each in held_out.tensors))
    accelerator.print("held-out loss:", loss.item())
accelerator.end_training()
