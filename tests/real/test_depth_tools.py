import pytest
import torch

import cutaway

RESNET = "timm/resnet18.a1_in1k"


def test_language_model_line_center_matches_model_loss():
    model, text = (cutaway.load("distilbert/distilgpt2"), "The river runs down to the sea, and the sea is never full.")
    ids = model.tokenizer(text, return_tensors="pt").input_ids
    before, center, after = cutaway.landscape(model, [text], grid=3, shape="line", over=["late"]).tables["surface"][
        "loss"
    ]
    with torch.no_grad():
        assert center == pytest.approx(model.module(ids, labels=ids).loss.item(), rel=1e-5)
    assert min(before, after) > center


def test_resnet_loss_is_sensitive_to_early_and_late_blocks():
    result = cutaway.landscape(RESNET, count=2, grid=3, shape="line", over=["early", "late"])
    surface = result.tables["surface"]
    assert surface.query("x == 0")["loss"].max() < 1e-5 and surface.query("x != 0")["loss"].min() > 0.1


def test_resnet_gradient_decorrelates_between_images():
    lines = cutaway.shatter(RESNET, points=3, span=0.002, draws=1).tables["lines"]
    assert lines["lag_1"].item() > 0.8 and abs(lines["between_ends"].item()) < 0.2
