"""Writes VERSION.zip: a tiny run of every analysis, without its report and weights, for later releases to load.

Run it once for each release: PYTHONPATH=tests python tests/stored_runs/write.py
"""

import json
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import tiny
import tiny_vision

import cutaway

TEXTS = ["a b a, then b", "=c <b>d</b> d", "one two one"]
RESNET_CHECKPOINT = "depth/checkpoints/residual-8-seed0"


def generate_runs():
    """Yields (name, result) pairs. Model paths are relative, so that no run records an absolute path."""
    small_config = {"num_hidden_layers": 2, "num_attention_heads": 2}
    for seed in (0, 1):
        tiny.save_text_model(f"trained/checkpoint-{seed + 1}", "gpt2", seed, **small_config)
    first_checkpoint, second_checkpoint = "trained/checkpoint-1", "trained/checkpoint-2"
    bert = tiny.save_text_model("bert", "bert", **small_config, hidden_size=128)
    llama = tiny.save_text_model("llama", "llama", num_hidden_layers=4)
    Path("text.txt").write_text("a===a\nb===b\n" * 200)
    red_patch_images = tiny_vision.make_red_patch_images(4)[0]

    yield "heads", cutaway.heads(bert, TEXTS)
    yield "series", cutaway.heads("trained", TEXTS)
    yield "transplant", cutaway.transplant(bert, method="plant", layers=[1], max_length=32)
    sizes = {"variables": 3, "supervised": 2, "width": 64, "heads": 4, "depth": 2, "test_count": 20, "batch_size": 8}
    yield "lego", cutaway.lego(arms=["random", "plant"], seeds=[0], steps=2, **sizes)
    yield "knockout", cutaway.knockout(llama, TEXTS, heads=["0.1", "1.0"], together=True, draws=3)
    yield "registers", cutaway.registers(tiny_vision.build_planted_model(), red_patch_images)
    yield "registers-text", cutaway.registers(first_checkpoint, TEXTS, ratio=1.1)
    yield "lesion", cutaway.lesion(llama, TEXTS, experiments=["all"], draws=2, remove=2, order=[0, 2, 2, 1])
    yield "stream", cutaway.stream(first_checkpoint, TEXTS, draws=2)
    yield "features-text", cutaway.features(first_checkpoint, TEXTS, layers=[0], channels=[1, 2], top=2)
    yield "diff", cutaway.diff(first_checkpoint, second_checkpoint, TEXTS, damage=["noise"])
    yield "depth", cutaway.depth(depths=[8, 14], steps=2, batch_size=8, width=4, count=40, init_depth=8, out="depth")
    yield "features", cutaway.features(RESNET_CHECKPOINT, count=4, layers=[-1, 0], channels=[1], top=1)
    yield "landscape", cutaway.landscape(RESNET_CHECKPOINT, grid=3, count=8, gradient=True)
    yield "shatter", cutaway.shatter(depths=[1, 4], width=8, points=16, draws=2)
    sizes = {"width": 8, "depth": 1, "heads": 2, "context": 8, "length": 12, "temperatures": [1]}
    yield "gpt", cutaway.gpt("text.txt", mixers=["none", "attention"], steps=2, budget=48, **sizes)
    toy_settings = {
        "threshold": {"dimension": 30, "samples": 40, "time": 1.1, "ratios": [0.8, 3]},
        "spiked": {"dimension": 8, "steps": 8},
        "retrieval": {"dimension": 16, "descent_dimensions": [6], "steps": 10, "width": 2, "wide_steps": 10},
        "sgd": {"dimension": 20, "steps": 3, "paths": 50},
    }
    for name, settings in toy_settings.items():
        yield f"toy-{name}", cutaway.toy(name, seeds=[0], **settings)


if __name__ == "__main__":
    archive, figures = Path(__file__).resolve().with_name(version("cutaway")), {}
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        for name, result in generate_runs():
            report_path = result.save(f"stored/{name}")
            report_path.unlink()
            for weights_directory in filter(Path.is_dir, report_path.parent.iterdir()):
                shutil.rmtree(weights_directory)
            figures[name] = list(result.figures)
        Path("stored/figures.json").write_text(json.dumps(figures))
        shutil.make_archive(archive, "zip", "stored")
