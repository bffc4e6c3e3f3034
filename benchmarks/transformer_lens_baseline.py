"""Model loading, head ablation and activation patching with TransformerLens, as a baseline."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from paired_passes import Pairs
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORE_INDEX = -100  # the default `ignore_index` of `F.cross_entropy`


@cache
def load_bridge(model_name: str) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(model_name)


def build_padded_batches(
    token_rows: Sequence[list[int]], batch_size: int, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Returns batches of right-padded token ids, each with its next-token targets."""
    batches = []
    for start in range(0, len(token_rows), batch_size):
        sequences = [*map(torch.tensor, token_rows[start : start + batch_size])]
        input_ids = pad_sequence(sequences, batch_first=True, padding_value=IGNORE_INDEX).to(device)
        batches.append((input_ids.clamp(min=0), F.pad(input_ids[:, 1:], (0, 1), value=IGNORE_INDEX)))
    return batches


@torch.no_grad()
def run_head_ablation_loop(
    bridge: Any, batches: Sequence[tuple[Tensor, Tensor]], heads: Sequence[tuple[int, int]]
) -> Tensor:
    """Returns the mean loss with each of `heads` zero-ablated. Calls `run_with_hooks` once per head and batch."""

    def zero_head(head: int, head_outputs: Tensor, hook: Any) -> Tensor:
        head_outputs[:, :, head] = 0
        return head_outputs

    def sum_loss(input_ids: Tensor, targets: Tensor, layer: int, head: int) -> Tensor:
        hooks = [(f"blocks.{layer}.attn.hook_z", partial(zero_head, head))]
        logits = bridge.run_with_hooks(input_ids, fwd_hooks=hooks)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    loss_sums = torch.stack([sum(sum_loss(*batch, *head) for batch in batches) for head in heads])
    return (loss_sums / sum((targets != IGNORE_INDEX).sum() for _, targets in batches)).cpu()


@torch.no_grad()
def run_patching_sweep(bridge: Any, pairs: Pairs, component: str) -> Tensor:
    """Returns the effects of TransformerLens's sweep over the "residual" stream by position, or over each "head"."""
    from transformer_lens import patching

    clean, corrupted = (ids.to(next(bridge.parameters()).device) for ids in (pairs.clean, pairs.corrupted))
    logits, cache = bridge.run_with_cache(clean)
    clean_score, corrupted_score = map(pairs.compute_logit_difference, (logits, bridge(corrupted)))
    sweep = {"residual": patching.get_act_patch_resid_pre, "head": patching.get_act_patch_attn_head_out_all_pos}
    scores = sweep[component](bridge, corrupted, cache, pairs.compute_logit_difference)
    return ((scores - corrupted_score) / (clean_score - corrupted_score)).flatten().cpu()
