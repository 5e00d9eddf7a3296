"""Trains other libraries' models, unchanged, beside their offloaded twins, and prints what differs.

Usage: library_twins.py URL LIBRARY.MODEL...
"""

import copy
import json
import os
import sys
import traceback
import warnings
from importlib import import_module
from unittest.mock import MagicMock

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import shardwell as sw
import shardwell.torch as swt

LR, ROWS, BATCH = 0.1, 30, 16


def ids(*shape):
    return torch.randint(1, ROWS, (BATCH, *shape))


def torchfm(name):
    """Its fields share one table, and FFM has a table for each field."""
    fields, hidden = [ROWS] * 3, {"mlp_dims": (8,), "dropout": 0.1}
    kind, options = {
        "dfm": ("DeepFactorizationMachineModel", hidden),
        "ffm": ("FieldAwareFactorizationMachineModel", {}),
        "xdfm": ("ExtremeDeepFactorizationMachineModel", hidden | {"cross_layer_sizes": (4, 4)}),
    }[name]
    model = getattr(import_module(f"torchfm.model.{name}"), kind)(fields, 4, **options)
    return model, lambda model: (model(ids(3)) - 1).square().mean()


def deepctr_torch(name):
    """It keeps the weights in plain lists for its penalty, and takes ids as floats."""
    from deepctr_torch import models
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat

    history = SparseFeat("hist_item", ROWS, 4, embedding_name="item")
    columns = [SparseFeat("user", ROWS, 4), SparseFeat("item", ROWS, 4)]
    columns.append(VarLenSparseFeat(history, 3, length_name="length"))
    second = ["item"] if name == "DIN" else columns
    model = getattr(models, name)(columns, second, l2_reg_embedding=0.01, init_std=0.1)

    def loss_of(model):
        inputs = torch.cat([ids(5), torch.randint(1, 4, (BATCH, 1))], 1).float()
        return (model(inputs) - 1).square().mean() + model.get_regularization_loss().sum()

    return model, loss_of


def torch_rechub(name):
    """Its features hold their embeddings, and two of these models score every item."""
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.basic.initializers import RandomNormal
    from torch_rechub.models import matching, ranking

    user, item = (SparseFeature(n, ROWS, 4, initializer=RandomNormal(0, 0.3)) for n in "ui")
    history = SequenceFeature("h", ROWS, 4, "concat", shared_with="i")
    model = {
        "DeepFM": lambda: ranking.DeepFM([user, item], [user, item], {"dims": [8]}),
        "DIN": lambda: ranking.DIN([user], [history], [item], {"dims": [8]}, {"dims": [8]}),
        "NARM": lambda: matching.NARM(history, 8, 0.1, 0.1),
        "STAMP": lambda: matching.STAMP(history, 0.3, 0.3),
    }[name]()

    def loss_of(model):
        scores = model({"u": ids(), "i": ids(), "h": ids(3)})
        return cross_entropy(scores, ids()) if scores.ndim == 2 else (scores - 1).square().mean()

    return model, loss_of


def transformers(name):
    """Each ties its output layer to its embedding. BART's embeddings are subclasses."""
    import transformers as library

    sizes = {"vocab_size": ROWS, "hidden_size": 8, "num_attention_heads": 2, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 1, "bos_token_id": 1, "eos_token_id": 2}
    halves = {"decoder_layers": 1, "decoder_attention_heads": 2}
    halves |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "scale_embedding": True}
    task, options = {
        "gpt2": (library.AutoModelForCausalLM, {}),
        "bert": (library.AutoModelForMaskedLM, {"intermediate_size": 8}),
        "bart": (library.AutoModelForSeq2SeqLM, halves),
    }[name]
    model = task.from_config(library.AutoConfig.for_model(name, **sizes, **options))
    return model, lambda model: model(input_ids=ids(5), labels=ids(5)).loss


def train(model, optimizer, loss_of):
    torch.manual_seed(1)
    model.train()
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@torch.no_grad()
def evaluate(model, loss_of):
    torch.manual_seed(2)
    return loss_of(model.eval())


def check(ps, name):
    def build():
        torch.manual_seed(0)
        library, _, model = name.partition(".")
        return globals()[library](model)

    def assert_same(found, expected):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)

    (twin, loss_of), (model, _) = build(), build()
    model = swt.offload(model, ps, optimizer=sw.SGD(LR), prefix=f"{name}.")
    optimizer = swt.TableOptimizer(model, torch.optim.SGD(model.parameters(), LR))
    train(twin, torch.optim.SGD(twin.parameters(), LR), loss_of)
    train(model, optimizer, loss_of)
    for key, module in twin.named_modules():
        if isinstance(module, torch.nn.Embedding):
            table = ps.table(model.get_submodule(key).table.name)
            assert_same(
                table.pull(np.arange(module.num_embeddings)), module.weight.numpy(force=True)
            )
    assert_same(model.state_dict(), twin.state_dict())

    # Each way of keeping the model gives what the twin gave, also after further training.
    expected, best = evaluate(twin, loss_of), copy.deepcopy(model.state_dict())
    copies = [copy.deepcopy(model), swt.materialize(model)]
    swt.save(ps, name, objects := {"model": model, "optimizer": optimizer})
    for restore in (lambda: model.load_state_dict(best), lambda: swt.load(ps, name, objects)):
        train(model, optimizer, loss_of)
        restore()
        assert_same(evaluate(model, loss_of), expected)
    train(model, optimizer, loss_of)
    assert_same([evaluate(each, loss_of) for each in copies], [expected] * 2)


if __name__ == "__main__":
    url, *names = sys.argv[1:]
    # DeepCTR's `utils` asks PyPI for its newest version. No model uses scikit-learn.
    unused = ["deepctr_torch.utils", "torch_rechub.trainers"]
    unused += ["sklearn", "sklearn.metrics", "sklearn.preprocessing"]
    sys.modules |= {name: MagicMock(__spec__=MagicMock()) for name in unused}
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    problems = dict.fromkeys(names)
    with sw.connect_sync(url) as ps:
        for name in names:
            try:
                check(ps, name)
            except Exception:
                problems[name] = traceback.format_exc(limit=-6)
    print(json.dumps(problems))
