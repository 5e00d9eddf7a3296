"""Other people's models train and score after `offload` as they did before it."""

import json
import os
from pathlib import Path

import pytest

from support import needs
from support.launching import launch
from support.shards import ROOT, Shards

LIBRARIES = ROOT / ".tools/models"
RECBOLE = """
    BPR NeuMF ConvNCF FISM NAIS LINE NGCF LightGCN DGCF ENMF NNCF SimpleX CDAE SpectralCF MacridVAE
    SGL LR FM NFM DeepFM xDeepFM AFM FFM FwFM FNN PNN DSSM WideDeep DCN DCNV2 AutoInt FiGNN EulerNet
    FPMC GRU4Rec NARM STAMP Caser NextItNet TransRec SASRec BERT4Rec SRGNN GCSAN FOSSIL SHAN
    RepeatNet HGN HRM NPE LightSANs SINE CORE DIN DIEN
"""
OTHERS = """
    torchfm.dfm torchfm.ffm torchfm.xdfm
    deepctr_torch.DeepFM deepctr_torch.DCN deepctr_torch.DIN
    torch_rechub.DeepFM torch_rechub.DIN torch_rechub.NARM torch_rechub.STAMP
    transformers.gpt2 transformers.bert transformers.bart
"""
pytestmark = pytest.mark.slow


def problems_of(program, models, store):
    """Return what went wrong, by model. One process runs them all, since imports are slow."""
    if not LIBRARIES.exists():
        needs.lacking(f"the packages of .ci/models.txt in {LIBRARIES}")
    with Shards(2, store) as shards, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(LIBRARIES), prepend=os.pathsep)
        printed = launch(Path(__file__).parent / "programs" / program, shards.url, *models.split())
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def recbole_problems(tmp_path_factory):
    return problems_of("recbole_twins.py", RECBOLE, tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def other_problems(tmp_path_factory):
    return problems_of("library_twins.py", OTHERS, tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.parametrize("model", RECBOLE.split())
def test_a_recbole_model_matches_its_twin(recbole_problems, model):
    assert recbole_problems[model] is None, recbole_problems[model]


@pytest.mark.parametrize("model", OTHERS.split())
def test_another_library_s_model_matches_its_twin(other_problems, model):
    assert other_problems[model] is None, other_problems[model]
