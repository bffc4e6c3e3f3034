"""Autoregressive sampling from a causal language model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def sample(
    model: Any,
    prompt: Sequence[int],
    temperatures: Sequence[float],
    length: int,
    *,
    seed: int = 0,
    banned: Sequence[int] = (),
) -> Tensor:
    """Samples one continuation of `prompt` at each temperature.

    Uses the Gumbel-max trick: argmax(logit + temperature * Gumbel noise) is a sample from softmax(logit / temperature).
    All rows use the same noise, so a row does not depend on the other temperatures.

    Args:
        model: A transformers causal language model, such as `Model.module`.
        prompt: Token ids to continue.
        temperatures: One temperature per output row. 0 gives greedy decoding.
        length: Number of tokens to generate.
        seed: Seed of the noise.
        banned: Tokens that are never sampled.

    Returns:
        Token ids of shape (temperature, length), without the prompt.
    """
    generator, context_length = torch.Generator().manual_seed(seed), model.config.max_position_embeddings
    ids = torch.tensor(prompt, device=model.device).expand(len(temperatures), -1)
    noise_scales = torch.tensor(temperatures, device=model.device)[:, None]
    for _ in range(length):
        logits = model(ids[:, -context_length:]).logits[:, -1].float()
        logits[:, list(banned)] = -torch.inf
        gumbel = -torch.empty(logits.shape[1]).exponential_(generator=generator).log()
        ids = torch.cat([ids, (logits + noise_scales * gumbel.to(logits)).argmax(1, keepdim=True)], 1)
    return ids[:, len(prompt) :]
