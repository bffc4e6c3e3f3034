"""Cases for `lego`, `depth` and `gpt`.

Each lower bound runs the forward and backward passes of training, and one pass over the test data. Learning curves,
probes, sampling and the optimizer count as cutaway's overhead. The ratio of steps to data size matches the defaults.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from case_registry import Workload, register_case
from inputs import write_texts
from torch import Tensor, nn

from cutaway.backends.devices import resolve_device
from cutaway.backends.precision import get_training_dtype
from cutaway.models.nets.convnet import ConvConfig, ConvNet
from cutaway.training.loop import autocast_to

DEVICE = resolve_device(None)


def run_training_passes(module: nn.Module, compute_output: Callable[[], Tensor], steps: int) -> None:
    """Runs `steps` forward and backward passes without an optimizer, and leaves `module` in eval mode."""
    with torch._C.DisableTorchFunction():  # table.py's oneDNN mode does not apply to bfloat16, and would add overhead
        for _ in range(steps):
            module.train().zero_grad()
            with autocast_to(get_training_dtype(DEVICE), DEVICE):
                loss = compute_output().float().square().mean()
            loss.backward()
    module.eval()


@register_case("lego")
def build_lego_workload(scale: int) -> Workload:
    from cutaway.models.nets.transformer import SmallConfig, SmallTransformer

    steps, test_count = 32 * scale, 32 * scale
    config = SmallConfig(hidden_size=96, num_attention_heads=3, num_hidden_layers=10, shared=True, qk_from="embedding")
    module = SmallTransformer(config).to(DEVICE)
    input_ids = torch.randint(40, (32, 42), device=DEVICE)

    def run_lower_bound() -> None:
        run_training_passes(module, lambda: module(input_ids, reuse_pattern=True)[0], steps)
        with torch.no_grad(), autocast_to(get_training_dtype(DEVICE), DEVICE):
            for _ in range(test_count // len(input_ids)):
                module(input_ids, depth=60, reuse_pattern=True)

    options = {"arms": ["random"], "seeds": [0], "steps": steps, "test_count": test_count, "random_depth": False}
    return Workload("lego", f"one arm, {steps} steps", run_lower_bound, options=options)


@register_case("depth")
def build_depth_workload(scale: int) -> Workload:
    steps, image_count = 40 * scale, 140 * scale
    modules = [
        ConvNet(ConvConfig(depth=20, residual=residual)).to(DEVICE, memory_format=torch.channels_last)
        for residual in (False, True)
    ]
    pixels = torch.randn(64, 3, 8, 8, device=DEVICE).contiguous(memory_format=torch.channels_last)

    def run_lower_bound() -> None:
        for module in modules:
            run_training_passes(module, lambda module=module: module(pixels), steps)
            with torch.no_grad():
                for _ in range((image_count + min(image_count, 360)) // len(pixels)):
                    module(pixels)

    options = {"depths": [20], "init_depth": 0, "steps": steps, "count": image_count}
    return Workload("depth", f"two nets of 20 layers, {steps} steps", run_lower_bound, options=options)


@register_case("gpt")
def build_gpt_workload(scale: int) -> Workload:
    from cutaway.models.nets.transformer import SmallConfig, SmallTransformerForCausalLM

    steps, path = 75 * scale, write_texts(30 * scale, 100, vary_lengths=False)
    text = Path(path).read_text()
    config = SmallConfig(vocab_size=len(set(text)) + 1, hidden_size=96, num_hidden_layers=3, causal=True)
    module, input_ids = SmallTransformerForCausalLM(config).to(DEVICE), torch.randint(40, (16, 64), device=DEVICE)

    def run_lower_bound() -> None:
        run_training_passes(module, lambda: module(input_ids).logits, steps)
        with torch.no_grad():
            for _ in range(len(text) // 10 // input_ids.numel()):
                module(input_ids)

    options = {"data": path, "mixers": ["attention"], "steps": steps, "length": 15 * scale, "budget": 0}
    return Workload("gpt", f"one model, {steps} steps", run_lower_bound, options=options)
