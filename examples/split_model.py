"""A model in two halves: embeddings on a CPU trainer, dense layers on a worker's accelerator.

    python examples/split_model.py http://127.0.0.1:8470

It needs PyTorch. It ends by comparing the result with the same model trained in one piece.
"""

import multiprocessing
import secrets
import sys

import numpy as np
import torch

import shardwell as sw

IDS, SLOTS, DIM, STEPS, LR = 50, 3, 4, 100, 0.5
TRAINER, WORKER = 0, 1


class DenseHalf:
    def __init__(self):
        torch.manual_seed(0)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        layers = torch.nn.Linear(SLOTS * DIM, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
        self.layers = torch.nn.Sequential(*layers).to(self.device)
        self.optimizer = torch.optim.SGD(self.layers.parameters(), lr=LR)

    def learn(self, rows, labels):
        logits = self.layers(rows.to(self.device).flatten(1))[:, 0]
        labels = torch.tensor(labels, device=self.device)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def stage(self, rows, labels):
        rows = torch.tensor(rows, requires_grad=True)
        return {"loss": self.learn(rows, labels), "grads": rows.grad.numpy()}


def batches():
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        keys = rng.integers(IDS, size=(64, SLOTS))
        yield keys, (keys[:, 0] % 2).astype(np.float32)


def run_worker(url, name):
    with sw.connect_sync(url) as ps, sw.SyncMember(ps, name, WORKER, 2) as group:
        group.serve({"learn": DenseHalf().stage})


def train_split(ps, name, table):
    with sw.SyncMember(ps, name, TRAINER, 2) as group:
        worker, losses = group.worker(WORKER), []
        worker.start_profiler()
        for keys, labels in batches():
            answer = worker.call("learn", rows=table.pull(keys), labels=labels)
            table.push(keys, answer["grads"])
            losses.append(answer["loss"])
        print(f"the worker computed for {worker.stop_profiler().seconds['learn']:.2f} s")
        worker.stop()
    print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


def train_whole(first_rows):
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(first_rows), freeze=False)
    dense, optimizer = DenseHalf(), torch.optim.SGD(embedding.parameters(), lr=LR)
    for keys, labels in batches():
        optimizer.zero_grad()
        dense.learn(embedding(torch.tensor(keys)), labels)
        optimizer.step()
    return embedding.weight.detach().numpy()


def main(url):
    name = f"split-{secrets.token_hex(4)}"
    spawn = multiprocessing.get_context("spawn")
    worker = spawn.Process(target=run_worker, args=(url, name), daemon=True)
    worker.start()
    with sw.connect_sync(url) as ps:
        table = ps.create_table(sw.SparseSpec(name, DIM, sw.SGD(lr=LR), sw.Normal(0, 0.5)))
        expected = train_whole(table.pull(np.arange(IDS)))
        train_split(ps, name, table)
        difference = np.abs(table.pull(np.arange(IDS)) - expected).max()
        ps.drop_table(name)
    worker.join()
    print(f"largest difference from the unsplit model: {difference:.1e}")


if __name__ == "__main__":
    main(sys.argv[1])
