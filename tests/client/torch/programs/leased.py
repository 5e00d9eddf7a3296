"""Cached trainers that run until they are stopped, under a short lease: leased.py WHAT URL."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardwell as sw
import shardwell.torch as swt
from shardwell.tables.lease import TableLease
from support.cached_models import Run, draw_ids


def save_and_go_on(ps):
    run = Run(ps, "collection", "4Mi")
    run.train(draw_ids(8))
    swt.save(ps, "day-1", run.state)
    print("saved", flush=True)
    try:
        run.train(itertools.cycle(draw_ids(8, seed=9)), prefetches=True)
    except sw.ConflictError as error:
        print(error.code, flush=True)


def count_on_ranks(ps):
    """Each step adds 1 to every row, until the file "stop" exists. The ranks check each lookup."""
    dist.init_process_group("gloo")
    table = swt.Embedding(ps.create_table(sw.SparseSpec("count", 1, sw.SGD(1), sw.Zeros())))
    model = torch.nn.Sequential(table, torch.nn.Linear(1, 1))
    model[1].weight.data.fill_(-1)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, stops = swt.TableOptimizer(model, cache="1Mi"), torch.zeros(1)
    for step in itertools.count():
        with torch.no_grad():
            assert table(torch.tensor([98, 99])).tolist() == [[step], [step]]
        model(torch.arange(100)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(stops.fill_(Path("stop").exists()))
        if stops:
            break
    optimizer.flush()
    if dist.get_rank() == 0:
        print(step + 1, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    TableLease.__init__.__kwdefaults__["duration_s"] = 4
    programs = {"resume": save_and_go_on, "ranks": count_on_ranks}
    programs[sys.argv[1]](sw.connect_sync(sys.argv[2]))
