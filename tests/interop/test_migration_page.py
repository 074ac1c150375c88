import copy
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from support.foreign_files import REFERENCE

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"


@pytest.fixture
def page_names(tmp_path, monkeypatch):
    """Runs the page's snippets, and gives the names that they define."""
    examples = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text(encoding="utf-8"))
    for file in (REFERENCE / "files").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    monkeypatch.chdir(tmp_path)
    names = {}
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{PAGE.name}, example {number}", "exec"), names)
    return names


def test_the_examples_run(page_names):
    assert page_names["trainer"].global_step == 2 and len(page_names["records"]) == 150


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.5, "warmup_steps": 1}])
def test_fine_tune_makes_the_updates_of_the_hugging_face_trainer(page_names, options):
    transformers = pytest.importorskip("transformers")
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 7, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(eos_token_id=0, bos_token_id=0, **sizes, **dropouts)
    ours = transformers.GPT2LMHeadModel(config).double()
    torch.nn.init.normal_(ours.lm_head.weight)  # So that the gradient needs clipping.
    theirs = copy.deepcopy(ours)
    # A batch holds all the samples, so their order doesn't matter.
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(7, (8, 6))]

    page_names["fine_tune"](ours, DataLoader(samples, 8), **options)
    arguments = transformers.TrainingArguments(use_cpu=True, save_strategy="no", **options)
    transformers.Trainer(theirs, arguments, train_dataset=samples).train()
    # The model computes its loss in fp32.
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-7)
