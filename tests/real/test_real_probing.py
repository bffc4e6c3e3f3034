from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import cutaway
from cutaway.runtime.config import DataConfig
from cutaway.runtime.pairs import read_pairs


@torch.no_grad()
def test_gpt2_name_movers_have_the_extreme_contributions_to_ioi():
    model = cutaway.load("openai-community/gpt2")
    table = cutaway.attribute_logits(model, "ioi", count=8).tables["contributions"]
    heads = table.query("component == 'head'").set_index(["layer", "head"]).contribution
    assert (heads.idxmax(), heads.idxmin()) == ((9, 9), (10, 7))
    batch = read_pairs(model, "ioi", DataConfig(count=8)).load_batch(range(8)).to(model.device)
    logits = model.module(**batch.inputs).logits[range(8), batch.output_positions]
    assert table.contribution.sum() == pytest.approx(-logits.gather(1, batch.answer_ids).diff().mean().item(), abs=1e-3)


@torch.no_grad()
def test_pruned_resnet_loads_with_the_printed_lines_and_has_the_reported_loss(tmp_path):
    paths = [str(files("skimage") / "data" / file_name) for file_name in ("coffee.png", "chelsea.png")]
    model, table = cutaway.load("timm/resnet50.a1_in1k"), {"image": paths, "label": ["n07920052", "n02123045"]}
    options = {
        "spare": [layer for layer in range(model.depth) if layer != 9],
        "experiments": [],
        "draws": 2,
        "out": tmp_path,
    }
    result, namespace = cutaway.lesion(model, table, remove=1, **options), {}
    exec(result.finding.partition("loads with:\n")[2], namespace)
    images = [Image.open(path).convert("RGB") for path in paths]
    logits = namespace["model"](torch.stack(list(map(namespace["transform"], images))))
    baseline, expected = result.tables["pruned"].loss
    assert F.cross_entropy(logits, torch.tensor([967, 281])).item() == pytest.approx(expected, abs=1e-3) != baseline
