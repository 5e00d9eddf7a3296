"""Saves a model in each way that is named, or loads what an earlier release saved in that way.

    python torch_state.py save|load URL FOLDER SAVER...

Either way it then trains one more step, which needs the optimizers' state, and prints the weights
as JSON.
"""

import json
import os
import sys

import torch

import shardwell as sw
import shardwell.torch as swt

IDS = torch.arange(5)
mode, url, folder, *savers = sys.argv[1:]
os.chdir(folder)
is_saving = mode == "save"


def build(ps, name):
    torch.manual_seed(is_saving)  # so that a load which restores nothing gives other weights
    table = ps.create_table(sw.SparseSpec(name, 4, sw.Adam(0.1)))
    return torch.nn.Sequential(swt.Embedding(table), torch.nn.Linear(4, 1))


def optimizer_of(model):
    return swt.TableOptimizer(model, torch.optim.Adam(model.parameters(), 0.1))


def step(model, optimizer):
    optimizer.zero_grad()
    model(IDS).square().sum().backward()
    optimizer.step()


def with_shardwell(ps):
    model = build(ps, "shardwell")
    objects = {"model": model, "optimizer": (optimizer := optimizer_of(model))}
    if is_saving:
        step(model, optimizer)
        swt.save(ps, "model", objects, metadata={"epoch": 3})
    else:
        assert swt.load(ps, "model", objects) == {"epoch": 3}
    step(model, optimizer)
    return model


def with_state_dict(ps):
    if not is_saving:
        ps.load("rows")
    model = build(ps, "state_dict")
    optimizer = optimizer_of(model)
    if is_saving:
        step(model, optimizer)
        ps.save("rows", tables=["state_dict"])
        torch.save([model.state_dict(), optimizer.state_dict()], "state.pt")
    else:
        model_state, optimizer_state = torch.load("state.pt", weights_only=True)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
    step(model, optimizer)
    return model


def with_lightning(ps):
    import lightning

    from shardwell.torch.lightning import TableCheckpoints

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build(ps, "lightning")

        def training_step(self, batch):
            return self.model(batch).square().sum()

        def configure_optimizers(self):
            return optimizer_of(self)

    def fit(epochs, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=[TableCheckpoints(ps)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Task(), torch.utils.data.DataLoader(IDS, len(IDS)), **options)
        return trainer

    if is_saving:
        fit(1).save_checkpoint("lightning.ckpt")
    return fit(2, ckpt_path="lightning.ckpt").lightning_module.model


def with_accelerate(ps):
    from accelerate import Accelerator

    from shardwell.torch.accelerate import include_tables

    accelerator, model = Accelerator(cpu=True), build(ps, "accelerate")
    model, optimizer = accelerator.prepare(model, optimizer_of(model))
    include_tables(accelerator, ps)
    if is_saving:
        step(model, optimizer)
        accelerator.save_state("accelerate")
    else:
        accelerator.load_state("accelerate")
    step(model, optimizer)
    return model


def record_relative_paths(ps):
    """Keep this machine's paths out of the metadata that is saved with a framework's rows."""
    save = ps.save

    def save_relative(name, **options):
        if "beside" in (options.get("metadata") or {}):
            options["metadata"] = {"beside": os.path.relpath(options["metadata"]["beside"])}
        return save(name, **options)

    ps.save = save_relative


weights = {}
with sw.connect_sync(url) as ps:
    if is_saving:
        record_relative_paths(ps)
    for saver in savers:
        linear = globals()[f"with_{saver}"](ps)[1]
        rows = ps.table(saver).pull(IDS.numpy())
        weights[saver] = [*rows.ravel().tolist(), *linear.weight[0].tolist(), linear.bias.item()]
print(json.dumps(weights))
