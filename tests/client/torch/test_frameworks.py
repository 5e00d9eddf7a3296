"""Lightning, Accelerate and JAX, each with the real package, and their examples."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardwell as sw
from support import needs
from support.launching import launch
from support.shards import ROOT

PROGRAMS = Path(__file__).parent / "programs"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_it_trains_and_restores_as_with_the_twin(connect, clusters, tmp_path, framework, ranks):
    needs.installed(framework), connect(2)
    program = PROGRAMS / f"under_{framework}.py"
    printed = launch(program, clusters[2].url, tmp_path, ranks, ranks=ranks if ranks > 1 else 0)
    assert printed.count("checked") == ranks


@pytest.mark.parametrize(("framework", "ranks"), [("lightning", 2), ("accelerate", 0)])
def test_its_example_learns(connect, clusters, framework, ranks):
    needs.installed(framework), connect(2)
    options = [f"--url={clusters[2].url}", *[f"--ranks={ranks}"] * bool(ranks)]
    printed = launch(ROOT / f"examples/with_{framework}.py", *options, ranks=ranks)
    assert float(printed.split()[-1]) < 0.2  # the ratings' variance is about 2


def test_the_jax_example_gives_the_rows_of_whole_matrices_in_jax(connect, clusters):
    needs.installed("jax"), connect(2)
    printed = launch(PROGRAMS / "under_jax.py", clusters[2].url)
    assert "checked" in printed


def test_rows_that_a_later_release_pointed_to_are_refused(connect):
    needs.module("torch")
    from shardwell.torch.checkpoints import linked_rows

    with pytest.raises(sw.InvalidInputError, match="later release"):
        linked_rows.load(connect("local"), {"version": 2, "rows": "day-1"}, ["emb"])


def test_no_framework_is_imported_unasked():
    needs.module("torch")
    code = (
        "import sys, torch, shardwell as sw, shardwell.torch as swt\n"
        "with sw.connect_sync('local') as ps:\n"
        "    swt.offload(torch.nn.Embedding(2, 2), ps)\n"
        "print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lightning", "accelerate", "torchrec", "jax", "onnx"} & set(imported)


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp_on_the_dense_part_trains_clips_and_saves(connect, clusters, ranks):
    connect(2)
    assert (
        launch(PROGRAMS / "under_fsdp.py", clusters[2].url, ranks=ranks).count("checked") == ranks
    )
