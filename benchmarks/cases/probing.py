"""Cases for `attribute_logits` and `probe_layers`."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from case_registry import Peer, Workload, load_cached_model, register_case
from forward_passes import run_forward
from inputs import TEMPORARY_DIRECTORY, load_token_batches, write_texts
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from transformer_lens_baseline import load_bridge

import cutaway
from cutaway.models.random_weights import randomize_weights
from cutaway.runtime.config import DataConfig
from cutaway.runtime.pairs import read_pairs

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"


@register_case("attribute_logits")
def build_attribution_workload(scale: int) -> Workload:
    """The lower bound is one forward pass of the whole model. The peer computes only the heads' contributions."""
    model = load_cached_model(GPT2)
    pairs = read_pairs(model, "ioi", DataConfig(count=32 * scale))
    batches = [batch.to(model.device) for batch in pairs.iter_batches(pairs.make_batch_indices())]

    @torch.no_grad()
    def run_with_cache() -> Tensor:
        bridge, contributions = load_bridge(GPT2), []
        last_name = f"blocks.{model.depth - 1}.hook_resid_post"
        for batch in batches:
            _, cache = bridge.run_with_cache(
                batch.inputs["input_ids"], names_filter=lambda name: name.endswith(("hook_z", last_name))
            )
            rows = torch.arange(len(batch)), batch.output_positions
            z = torch.stack([cache[f"blocks.{layer}.attn.hook_z"][rows] for layer in range(model.depth)])
            directions = (bridge.W_U.T[batch.answer_ids] * batch.answer_weights[..., None]).sum(1)
            directions = directions * bridge.ln_final.weight / cache[last_name][rows].std(1, correction=0)[:, None]
            directions = directions - directions.mean(1, keepdim=True)
            contributions.append(torch.einsum("lbhc,lhcw,bw->blh", z, bridge.W_O, directions))
        return torch.cat(contributions).mean(0).flatten().cpu()

    return Workload(
        "attribute_logits",
        f"GPT-2, {32 * scale} IOI prompts",
        partial(run_forward, model.module, [batch.inputs["input_ids"] for batch in batches]),
        [GPT2],
        options={"count": 32 * scale},
        peer=Peer(
            "`run_with_cache`",
            run_with_cache,
            lambda result: result.tables["contributions"].query("component == 'head'").contribution,
        ),
    )


@register_case("probe_layers")
def build_probing_workload(scale: int) -> Workload:
    """The lower bound is two passes through the blocks, one for each model, and fits no probe."""
    model, text_path = load_cached_model(DISTILGPT2), write_texts(40 * scale, 12)
    texts, table_path = Path(text_path).read_text().splitlines(), TEMPORARY_DIRECTORY / f"labeled-{scale}.csv"
    pd.DataFrame({"text": texts, "label": ["the" in text.split() for text in texts]}).to_csv(table_path, index=False)
    samples = cutaway.probe_layers(model, table_path, layers=[0], random_model=False).tables["predictions"]

    @torch.inference_mode()
    def read_features() -> list[np.ndarray]:
        """Returns the mean hidden state before the first block and after each one."""
        transformer, features, last_outputs = model.module.base_model, [], []
        order = np.argsort([len(ids) for ids in model.tokenizer(texts).input_ids])
        with transformer.ln_f.register_forward_pre_hook(lambda _, args: last_outputs.append(args[0])):
            for indices in np.array_split(order, len(texts) // 20):
                rows = [torch.tensor(model.tokenizer(texts[index]).input_ids) for index in indices]
                ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
                states = transformer(ids.clamp(min=0), output_hidden_states=True, use_cache=False).hidden_states
                mask = (ids >= 0)[..., None]
                features.append((torch.stack([*states[:-1], last_outputs.pop()]) * mask).sum(2) / mask.sum(1))
        return list(torch.cat(features, 1)[:, np.argsort(order)].cpu().numpy())

    def run_scikit_learn() -> list[float]:
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        trained = read_features()
        with randomize_weights(model.module, 0):
            untrained = read_features()
        problems = ((trained, samples.label), (trained, samples.control_label), (untrained, samples.label))
        accuracies = [
            (
                cross_val_predict(probe, features, labels.to_numpy(str), cv=PredefinedSplit(samples.fold)) == labels
            ).mean()
            for layer_features, labels in problems
            for features in layer_features
        ]
        return accuracies[1 : model.depth + 1]

    return Workload(
        "probe_layers",
        f"DistilGPT2, {40 * scale:,} texts",
        partial(run_forward, model.module.base_model, 2 * load_token_batches(model, text_path)),
        [DISTILGPT2],
        options={"data": str(table_path)},
        peer=Peer("scikit-learn", run_scikit_learn, lambda result: result.tables["probes"].accuracy),
    )
