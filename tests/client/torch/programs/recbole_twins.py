"""Trains RecBole's models, unchanged, beside their offloaded twins, and prints what differs.

Usage: recbole_twins.py URL MODEL... The data is a slice of the MovieLens that RecBole ships.
"""

import copy
import itertools
import json
import logging
import random
import sys
import traceback
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import scipy.sparse
import torch

import shardwell as sw
import shardwell.torch as swt

LR, STEPS = 0.01, 4
EVENTS = ["user_id", "item_id", "timestamp"]
FEATURES = {"user": ["user_id", "age", "gender"], "item": ["item_id", "release_year"]}
RANKING_SEQUENCES = ("DIN", "DIEN")


def import_recbole():
    """RecBole was written for older libraries, and imports some that these models do not use."""
    unused = ["torch.utils.tensorboard", "thop", "thop.profile", "texttable", "colorlog"]
    unused += ["colorama", "sklearn", "sklearn.metrics", "sklearn.utils.extmath"]
    unused += ["sklearn.linear_model", "sklearn.exceptions"]
    sys.modules |= {name: MagicMock() for name in unused}
    vars(np).update(float_=np.float64, complex_=np.complex128, unicode_=np.str_, float=float)
    vars(np).update(int=int)
    scipy.sparse.dok_matrix._update = lambda matrix, items: matrix._dict.update(items)
    # Before pandas 3, `agg(len)` gave the length of each element.
    pd.Series.agg = lambda series, f: series.map(f) if f is len else f(series.to_numpy())
    import recbole.config
    import recbole.data
    import recbole.data.dataset
    import recbole.utils

    fill_sequences = recbole.data.dataset.Dataset._fill_nan

    def fill_missing(dataset):
        """RecBole fills a column in place, which does nothing since pandas 3."""
        for frame in (getattr(dataset, name) for name in dataset.feat_name_list):
            frame.fillna(dict.fromkeys(frame.select_dtypes("number"), 0), inplace=True)
        fill_sequences(dataset)

    recbole.data.dataset.Dataset._fill_nan = fill_missing
    return recbole


def write_data(folder):
    source = Path(recbole.__file__).parent / "dataset_example/ml-100k"
    folder.mkdir()
    header, *lines = (source / "ml-100k.inter").read_text().splitlines(keepends=True)
    kept = [line for line in lines if int(line.split()[0]) <= 80 and int(line.split()[1]) <= 400]
    (folder / "mini.inter").write_text(header + "".join(kept))
    for kind in ("user", "item"):
        (folder / f"mini.{kind}").write_bytes((source / f"ml-100k.{kind}").read_bytes())


def predicts_clicks(name):
    return recbole.utils.get_model(name).type == recbole.utils.ModelType.CONTEXT


def config_for(name):
    settings = {"use_gpu": False, "data_path": ".", "train_batch_size": 128}
    settings |= {"MAX_ITEM_LIST_LENGTH": 10, "load_col": {"inter": EVENTS}}
    if predicts_clicks(name):
        columns = FEATURES | {"inter": [*EVENTS, "rating"], "item": [*FEATURES["item"], "class"]}
        settings |= {"threshold": {"rating": 4}, "load_col": columns}
    if name in RANKING_SEQUENCES:
        settings["load_col"] = FEATURES | {"inter": EVENTS}
        settings["eval_args"] = {"mode": "uni10", "order": "TO"}
        settings["train_neg_sample_args"] = {"distribution": "uniform", "sample_num": 1}
    try:
        return recbole.config.Config(name, "mini", config_dict=settings)
    except ValueError:  # a model with a full softmax takes no negatives
        settings["train_neg_sample_args"] = None
        return recbole.config.Config(name, "mini", config_dict=settings)


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def train(model, optimizer, batches):
    seed(1)
    model.train()
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model.calculate_loss(copy.deepcopy(batch))
        loss = sum(loss) if isinstance(loss, tuple) else loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def score(name, model, dataset, batch):
    model.eval()
    if predicts_clicks(name) or name in RANKING_SEQUENCES:
        return model.predict(batch[:256])
    try:
        return model.full_sort_predict(batch[:4])
    except NotImplementedError:
        every_item = batch[:1].repeat_interleave(dataset.item_num)
        every_item.update(dataset.get_item_feature())
        return model.predict(every_item)


def check(ps, name):
    config = config_for(name)
    seed(0)
    training, _, test = recbole.data.data_preparation(config, recbole.data.create_dataset(config))
    batches, probe = list(itertools.islice(itertools.cycle(training), STEPS)), next(iter(test))[0]
    dataset = training._dataset

    def build():
        seed(0)
        return recbole.utils.get_model(name)(config, dataset)

    twin = build()
    embeddings = {key: m for key, m in twin.named_modules() if isinstance(m, torch.nn.Embedding)}
    first_weights = {key: module.weight.detach().clone() for key, module in embeddings.items()}
    losses = train(twin, torch.optim.SGD(twin.parameters(), LR), batches)

    model = swt.offload(build(), ps, optimizer=sw.SGD(LR), prefix=f"{name}.")
    optimizer = swt.TableOptimizer(model, torch.optim.SGD(model.parameters(), LR))
    np.testing.assert_allclose(train(model, optimizer, batches), losses, rtol=1e-4)
    for key, first in first_weights.items():
        # The rows are read from the shards by name, and not through the module.
        rows = ps.table(model.get_submodule(key).table.name).pull(np.arange(len(first)))
        expected = embeddings[key].weight.detach()
        error = (torch.from_numpy(rows) - expected).norm()
        assert error <= 2e-3 * (expected - first).norm() + 1e-6, f"the rows of {key} differ"
    scores = [score(name, each, dataset, probe) for each in (model, twin)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-3)


if __name__ == "__main__":
    url, *names = sys.argv[1:]
    del sys.argv[1:]  # RecBole reads the command line
    recbole = import_recbole()
    logging.disable(), warnings.simplefilter("ignore")
    write_data(Path("mini"))
    problems = dict.fromkeys(names)
    with sw.connect_sync(url) as ps:
        for name in names:
            try:
                check(ps, name)
            except Exception:
                problems[name] = traceback.format_exc(limit=-4)
    print(json.dumps(problems))
