"""Modules from no known library: token ids as data, plain tokenizers, what outputs mean, and their checkpoints."""

import copy

import datasets
import numpy as np
import pandas as pd
import plain_models
import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
import transformers
from plain_models import CONTEXT, VOCABULARY, WIDTH, Decoder, Weights
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import cutaway
from cutaway import CutawayError

IDS = torch.randint(VOCABULARY, (6, 9), generator=torch.Generator().manual_seed(0))
POINTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LETTERS = " abcdefghijklmnopqr"


@pytest.fixture(scope="module")
def decoder():
    return Decoder(Weights()).eval()


def get_baseline(model, data, **options):
    return cutaway.lesion(model, data, experiments=["delete"], **options).tables["deletions"].iloc[0]


def compute_next_token_loss(module, ids):
    return F.cross_entropy(module(ids)[:, :-1].mT, ids[:, 1:]).item()


class EndlessIds(IterableDataset):
    def __iter__(self):
        while True:
            yield from IDS


class CharacterTokenizer:
    def encode(self, text):
        return [{letter: index for index, letter in enumerate(LETTERS)}[letter] for letter in text]

    def decode(self, ids):
        return "".join(LETTERS[index] for index in ids)


SOURCES = {
    "tensor": lambda: IDS,
    "uint16 array": lambda: IDS.numpy().astype(np.uint16),
    "lists": lambda: IDS.tolist(),
    "list of tensors": lambda: list(IDS),
    "list of dicts": lambda: [{"input_ids": row} for row in IDS.tolist()],
    "mapping": lambda: {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)},
    "padded with -1": lambda: F.pad(IDS, (0, 2), value=-1),
    "padded on the left": lambda: {"input_ids": F.pad(IDS, (2, 0)), "attention_mask": F.pad(IDS * 0 + 1, (2, 0))},
    "shifted pair": lambda: (IDS[:, :-1], IDS[:, 1:]),
    "unshifted labels": lambda: {"input_ids": IDS, "labels": IDS},
    "torch dataset": lambda: TensorDataset(IDS),
    "torch dataset of pairs": lambda: TensorDataset(IDS[:, :-1], IDS[:, 1:]),
    "hub dataset": lambda: datasets.Dataset.from_dict({"input_ids": IDS.tolist(), "id": list("abcdef")}),
    "shuffled loader": lambda: DataLoader(TensorDataset(IDS[:, :-1], IDS[:, 1:]), 4, shuffle=True, drop_last=True),
    "list of pairs": lambda: list(zip(IDS[:, :-1], IDS[:, 1:], strict=True)),
    "x and y": lambda: {"x": IDS[:, :-1], "y": IDS[:, 1:]},
    "loader of triples": lambda: DataLoader(TensorDataset(IDS[:, :-1], IDS[:, 1:] >= 0, IDS[:, 1:]), 4),
    "sequence-first loader": lambda: DataLoader(IDS, 6, collate_fn=nn.utils.rnn.pad_sequence),
    "loader of lists": lambda: DataLoader(IDS.tolist(), 2),
    "loader of a tensor": lambda: DataLoader(IDS, 2),
    "loader of dicts": lambda: DataLoader([{"input_ids": row} for row in IDS], 4),
    "loader of a subset": lambda: DataLoader(torch.cat([IDS, IDS * 0]), 4, sampler=SubsetRandomSampler(range(6))),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_container_of_ids_gives_the_next_token_loss(decoder, source):
    state = torch.get_rng_state()
    assert get_baseline(decoder, SOURCES[source]()).loss == pytest.approx(compute_next_token_loss(decoder, IDS), 1e-5)
    assert torch.equal(state, torch.get_rng_state())


def test_stream_is_read_up_to_count(decoder):
    for source in (EndlessIds(), DataLoader(EndlessIds(), 4)):
        assert get_baseline(decoder, source, count=6).loss == pytest.approx(compute_next_token_loss(decoder, IDS), 1e-5)


def test_padding_of_a_collate_function_is_not_scored(decoder):
    rows = [IDS[0, :3], IDS[1]]
    loader = DataLoader(rows, 2, collate_fn=lambda items: nn.utils.rnn.pad_sequence(items, batch_first=True))
    assert get_baseline(decoder, loader).loss == pytest.approx(get_baseline(decoder, rows).loss)


def test_skip_connection_across_blocks_is_replayed():
    class UNet(Decoder):
        def run_blocks(self, x):
            skip = self.blocks[0](x)
            return self.blocks[2](self.blocks[1](skip) + skip)

    module = UNet(Weights()).eval()
    actual = cutaway.lesion(module, IDS, experiments=["delete"]).tables["deletions"].loss[1]
    module.blocks[0] = nn.Identity()
    assert actual == pytest.approx(compute_next_token_loss(module, IDS), 1e-5)


def test_stream_omits_gradients_of_a_module_in_inference_mode():
    class Generator(Decoder):
        @torch.inference_mode()
        def forward(self, tokens, start_pos):
            return super().forward(tokens[:, start_pos:])

    result = cutaway.stream(Generator(Weights()), IDS)
    assert "paths" not in result.tables and "backward pass fails" in " ".join(result.notes)
    assert result.tables["readout"].loss.iloc[-1] == pytest.approx(
        compute_next_token_loss(Decoder(Weights()), IDS), 1e-5
    )


def test_one_long_sequence_is_split_into_windows_of_the_context(decoder):
    sequence = IDS.flatten()[: 4 * CONTEXT]
    expected = compute_next_token_loss(decoder, sequence.view(4, CONTEXT))
    assert get_baseline(decoder, sequence).loss == pytest.approx(expected, 1e-5)


def test_one_target_per_input_is_scored_at_the_last_token_of_a_causal_model(decoder):
    rows, targets = [IDS[0, :4], IDS[1], IDS[2, :6]], torch.tensor([3, 1, 7])
    expected = F.cross_entropy(torch.stack([decoder(row[None])[0, -1] for row in rows]), targets).item()
    assert get_baseline(decoder, (rows, targets)).loss == pytest.approx(expected, 1e-5)


def test_metric_sees_source_indices_of_a_sampled_loader(decoder):
    def compare_with_source(logits, batch):
        return (batch.inputs["input_ids"] == IDS[batch.index]).float().mean(1)

    assert get_baseline(decoder, DataLoader(IDS, 2, shuffle=True), count=3, metric=compare_with_source).metric == 1


def test_ids_give_the_tables_of_the_texts_that_they_encode():
    model, texts = tiny.build_text_model("bert"), ["a b a c", "the flour and the water"]
    actual, expected = (cutaway.heads(model, data).tables for data in (model.tokenizer(texts)["input_ids"], texts))
    pd.testing.assert_frame_equal(actual["heads"], expected["heads"])


def test_special_ids_and_token_labels_reach_patterns_and_examples(decoder):
    ids = [[5, 18, 2, 5, 18, 3]]
    result = cutaway.heads(decoder, ids, special_ids=[18], token_labels=lambda token: f"<{token}>")
    with (model := cutaway.load(decoder)).record("*.hook_pattern") as cache:
        model(ids)
    expected = cache["blocks.0.attn.hook_pattern"][0, :, [2, 3, 5]][..., [1, 4]].sum(-1).mean(-1)
    np.testing.assert_allclose(
        result.tables["heads"].query("pattern == 'broadcast' and layer == 0").score, expected, 1e-4
    )
    assert [token.strip() for token in result.examples["inputs"][0]["tokens"]] == [f"<{token}>" for token in ids[0]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1] * 13, [2] * 3], {}, "Input 0 of `data` has 13 tokens, more than the model's context of 12"),
        ([[1, 19], [2, 3]], {}, "token id 19, but Decoder has 19 tokens"),
        ([[1, -1, 2], [2, 3]], {}, "padding between its tokens"),
        ([[1, 2], []], {}, "Input 1 of `data` has no tokens"),
        ([[1, 2], [0.5, 1]], {}, "integer token ids"),
        ([[1, 2], "a b"], {}, "not all arrays of numbers"),
        ((IDS, IDS[:4]), {}, "differ in their number of inputs"),
        ((IDS, IDS[:, :4]), {}, "do not fit an output"),
        ((IDS, torch.ones_like(IDS)), {}, "look like an attention mask"),
        ({"input_ids": IDS, "mask": IDS}, {}, r"has the keys \['mask'\]"),
        (EndlessIds(), {}, "Pass `count`"),
        (None, {}, "no tokenizer. Pass token ids as `data`"),
        (["a z"], {"tokenizer": CharacterTokenizer()}, "cannot encode 'a z': KeyError"),
        (["a b"], {"tokenizer": object()}, "encode and decode"),
        (["a b"], {"tokenizer": CharacterTokenizer(), "special_ids": [0]}, "`special_ids` applies only"),
        (IDS, {"task": "ranking"}, "`task` must be one of"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(decoder, data, options, message, monkeypatch):
    monkeypatch.setattr("cutaway.data.samples.MAX_STREAMED_INPUTS", 50)
    with pytest.raises(CutawayError, match=message):
        cutaway.lesion(decoder, data, **options)


def test_fixed_length_model_is_traced_at_the_length_of_its_data():
    class FixedLength(Decoder):
        def embed(self, ids):
            return self.embedding(ids) + self.positions.weight

    module, ids = FixedLength(Weights()).eval(), IDS.flatten()[: 4 * CONTEXT].view(4, CONTEXT)
    assert get_baseline(module, ids).loss == pytest.approx(compute_next_token_loss(module, ids), 1e-5)
    with pytest.raises(CutawayError, match="fails on an input of 9 tokens"):
        cutaway.lesion(cutaway.load(module, example=ids), IDS)


def test_object_with_encode_and_decode_is_a_tokenizer(decoder):
    tokenizer, texts = CharacterTokenizer(), ["ab cab", "rq pon"]
    ids = torch.tensor(list(map(tokenizer.encode, texts)))
    model = cutaway.load(decoder, tokenizer=tokenizer)
    assert get_baseline(model, texts).loss == pytest.approx(compute_next_token_loss(decoder, ids), 1e-5)
    assert cutaway.heads(model, texts).examples["inputs"][0]["tokens"] == list(texts[0])
    torch.testing.assert_close(model(texts[0]), decoder(ids[:1]))
    torch.testing.assert_close(model(["ab", texts[1]])[1], decoder(ids)[1])


def test_tiktoken_encoding_reads_lego_and_its_special_tokens():
    tiktoken = pytest.importorskip("tiktoken")
    ranks = {bytes([index]): index for index in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r" ?\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|end|>": 256})
    module = tiny.build_text_module("gpt2", vocab_size=257, max_position_embeddings=256)
    table = cutaway.heads(module, tokenizer=encoding, count=2).tables["heads"]
    assert table.query("pattern == 'variable'").score.notna().all()
    tokenizer = cutaway.load(module, tokenizer=encoding).tokenizer
    assert tokenizer.encode("a<|end|>") == [97, 256] and tokenizer.all_special_ids == [256]


@pytest.mark.parametrize("pad_id", [-1, tiny.VOCABULARY_SIZE])
def test_pad_id_outside_the_embedding_changes_nothing(pad_id):
    model, texts = tiny.build_text_model("gpt2"), ["a b a c", "the flour and the water"]
    actual = get_baseline(tiny.build_text_model("gpt2", pad_token_id=pad_id), texts, batch_size=2).loss
    assert actual == pytest.approx(get_baseline(model, texts).loss, 1e-5)


def test_model_with_only_last_position_logits_predicts_the_next_token():
    class LastPosition(Decoder):
        def forward(self, idx):
            return super().forward(idx)[:, -1]

    module, rows = LastPosition(Weights()).eval(), [IDS[0, :4], IDS[1]]
    pruned = copy.deepcopy(module)
    del pruned.blocks[1]
    baseline, changed = (torch.cat([net(row[None]) for row in rows]).log_softmax(-1) for net in (module, pruned))
    table = cutaway.lesion(module, rows, predict="next", experiments=["delete"]).tables["deletions"]
    assert table.kl[2] == pytest.approx(
        F.kl_div(changed, baseline, reduction="batchmean", log_target=True).item(), 1e-3
    )


@pytest.mark.parametrize("signature", ["named", "keywords"])
def test_wrapper_gets_every_tokenizer_output_that_it_accepts(signature):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.BertForSequenceClassification(tiny.build_text_module("bert").config).eval()

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.inner(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)

    class Keywords(Named):
        def forward(self, **inputs):
            return self.inner(**inputs)

    module, tokenizer = (Named if signature == "named" else Keywords)(), tiny.get_family_tokenizer("bert")
    data = {"sentence1": ["a b", "c d e f"], "sentence2": ["g h i", "j"], "label": [0, 1]}
    actual, expected = (
        get_baseline(net, data, tokenizer=tokenizer, batch_size=2).loss for net in (module, module.inner)
    )
    assert actual == pytest.approx(expected, 1e-5)


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


def build_vector_net(*final_modules, width=3):
    torch.manual_seed(0)
    return nn.Sequential(Residual(4, 4), Residual(4, 4), nn.Linear(4, width), *final_modules)


def compute_outputs(module):
    """Returns the outputs on `POINTS` of the module, and of the module without its second block."""
    with torch.no_grad():
        return module(POINTS), nn.Sequential(module[0], *module[2:])(POINTS)


def test_tensor_data_is_not_copied():
    context = cutaway.RunContext()
    data = context.load_data(cutaway.load(build_vector_net(), example=POINTS), POINTS)
    assert data.inputs["input"].data_ptr() == POINTS.data_ptr()


def test_output_without_evidence_needs_a_task_or_a_metric():
    with pytest.raises(CutawayError, match=r"output of shape \(batch, 3\) means. Pass `task`"):
        cutaway.lesion(build_vector_net(), POINTS)
    with pytest.raises(CutawayError, match="Pass `task`"):  # soft classes, independent labels, or values?
        cutaway.lesion(build_vector_net(), (POINTS, POINTS[:, :3].sigmoid()))
    row = get_baseline(build_vector_net(), POINTS, metric=lambda output, batch: output[:, 0])
    assert row.metric == pytest.approx(compute_outputs(build_vector_net())[0][:, 0].mean().item(), 1e-5) and np.isnan(
        row.kl
    )


@pytest.mark.parametrize("width", [1, 3])
def test_real_targets_make_a_regression(width):
    module, targets = build_vector_net(width=width), POINTS[:, :width]
    baseline, changed = compute_outputs(module)
    result = cutaway.lesion(module, (POINTS, targets.squeeze(1)), experiments=["delete"])
    table = result.tables["deletions"]
    np.testing.assert_allclose(table.mse[[0, 2]], [F.mse_loss(output, targets) for output in (baseline, changed)], 1e-5)
    assert table.deviation[2] == pytest.approx(F.mse_loss(changed, baseline).item(), 1e-4) and table.kl.isna().all()
    assert "mean squared error" in result.finding and result.figures
    assert cutaway.stream(module, (POINTS, targets), draws=2).tables["paths"].norm.notna().all()
    surface = cutaway.landscape(module, POINTS, task="regression", grid=3, shape="line").tables["surface"]
    assert surface.loss[1] == 0 < surface.loss[0]


@pytest.mark.parametrize(("final_modules", "options"), [([nn.Sigmoid()], {}), ([], {"task": "multi_label"})])
def test_independent_labels_get_binary_measures(final_modules, options):
    targets, (baseline, changed) = (POINTS[:, :3] > 0).float(), compute_outputs(build_vector_net())
    result = cutaway.lesion(build_vector_net(*final_modules), (POINTS, targets), experiments=["delete"], **options)
    row, distributions = (
        result.tables["deletions"].iloc[2],
        [torch.distributions.Bernoulli(logits=z) for z in (baseline, changed)],
    )
    assert row.loss == pytest.approx(F.binary_cross_entropy_with_logits(changed, targets).item(), 1e-4)
    assert row.accuracy == pytest.approx(((changed > 0) == targets).float().mean().item())
    assert row.kl == pytest.approx(torch.distributions.kl_divergence(*distributions).mean().item(), 1e-3)


def test_squeezed_output_keeps_its_batch_axis():
    class Squeeze(nn.Module):
        def forward(self, x):
            return x.squeeze()

    module = build_vector_net(Squeeze(), width=1)
    expected = F.mse_loss(module(POINTS), POINTS[:, 0]).item()
    assert get_baseline(module, (POINTS, POINTS[:, 0]), batch_size=11).mse == pytest.approx(expected, 1e-5)


def test_probabilities_give_the_tables_of_their_logits():
    options = {"data": (POINTS, POINTS[:, :3].argmax(1)), "experiments": ["delete"]}
    actual, expected = (
        cutaway.lesion(net, **options).tables for net in (build_vector_net(nn.Softmax(1)), build_vector_net())
    )
    pd.testing.assert_frame_equal(actual["deletions"], expected["deletions"], rtol=1e-3, atol=1e-6)
    assert cutaway.load(build_vector_net(nn.Softmax(1)), example=POINTS).task == "classifier"


def test_normalized_or_headless_output_is_features():
    class Normalize(nn.Module):
        def forward(self, x):
            return F.normalize(x)

    class Headless(Decoder):
        def forward(self, idx):
            return self.run_blocks(self.embed(idx % WIDTH))

    assert cutaway.load(build_vector_net(Normalize()), example=POINTS).task == "features"
    weights = Weights()
    weights.embedding = nn.Embedding(WIDTH, WIDTH)  # the stream is as wide as logits would be
    assert cutaway.load(Headless(weights)).task == "features"


@pytest.mark.parametrize(
    ("problem_type", "labels", "targets"),
    [
        ("multi_label_classification", ["joy", "fear, joy", "fear|anger"], [[1, 0, 0], [1, 0, 1], [0, 1, 1]]),
        ("multi_label_classification", [[0], [0, 2], [1, 2]], [[1, 0, 0], [1, 0, 1], [0, 1, 1]]),
        ("multi_label_classification", [[1, 0, 0], [1, 0, 1], [0, 1, 1]], [[1, 0, 0], [1, 0, 1], [0, 1, 1]]),
        ("regression", [[1.5, 0, -2], [1, 0, 1], [0, 3, 1]], [[1.5, 0, -2], [1, 0, 1], [0, 3, 1]]),
    ],
)
def test_problem_type_selects_the_models_training_loss(problem_type, labels, targets):
    names = dict(enumerate(["joy", "anger", "fear"]))
    config = tiny.build_text_module("bert", id2label=names, problem_type=problem_type).config
    module, tokenizer = transformers.BertForSequenceClassification(config).eval(), tiny.get_family_tokenizer("bert")
    texts = ["a b c", "d e f", "g h i"]
    expected = module(**tokenizer(texts, return_tensors="pt"), labels=torch.tensor(targets).float()).loss.item()
    row = get_baseline(module, {"text": texts, "label": labels}, tokenizer=tokenizer)
    assert row["mse" if problem_type == "regression" else "loss"] == pytest.approx(expected, 1e-4)


def test_backbone_is_scored_on_its_deepest_feature_map():
    module = timm.create_model("resnet10t", features_only=True, zero_init_last=False).eval()
    pixels = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(cutaway.load(module, image_size=32)(pixels), module(pixels)[-1], atol=1e-4, rtol=1e-4)


def test_branch_that_cannot_be_adapted_is_rejected():
    class ScaledBranches(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            for branch in self.branches:
                x = x + 0.5 * branch(x)
            return x

    with pytest.raises(CutawayError, match="3 module calls and 3 additions, but no module computes"):
        cutaway.load(ScaledBranches(), example=POINTS)
    with pytest.raises(CutawayError, match=r"branches\.0 in `blocks` is only a branch"):
        cutaway.load(ScaledBranches(), example=POINTS, blocks=["branches"])
    with pytest.raises(CutawayError, match=r"ScaledBranches\.forward\(x\) fails on token ids .* `example`"):
        cutaway.load(ScaledBranches())


def test_named_branches_of_a_parent_become_blocks():
    module, weights = plain_models.build_style("parent_residual")
    model = cutaway.load(module, blocks=[f"blocks.{layer}.{index}" for layer in range(3) for index in range(2)])
    expected = plain_models.run_reference(weights, IDS[0], order=[0, 2])[0]
    torch.testing.assert_close(model(IDS[:1], order=[0, 1, 4, 5])[0], expected, atol=1e-5, rtol=1e-4)


def test_sequence_first_tensors_are_rejected():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2, enable_nested_tensor=False)
    with pytest.raises(CutawayError, match="batch on axis 0"):
        cutaway.stream(encoder, POINTS.view(3, 4, 4))


@pytest.fixture
def checkpoints(tmp_path):
    for step in (0, 50, 200):
        torch.save({"model": Decoder(Weights(seed=step)).state_dict(), "iter": step}, tmp_path / f"step_{step}.pt")
    return tmp_path


@pytest.mark.parametrize("is_factory", [True, False])
def test_directory_of_state_dicts_is_a_series(checkpoints, is_factory):
    module = Decoder(Weights(seed=7))
    architecture = (lambda: Decoder(Weights())) if is_factory else module
    table = cutaway.lesion(checkpoints, IDS, architecture=architecture, experiments=["delete"]).tables["deletions"]
    expected = [compute_next_token_loss(Decoder(Weights(seed=step)), IDS) for step in (0, 50, 200)]
    np.testing.assert_allclose(table.query("block == -1").loss, expected, 1e-5)
    assert torch.equal(module.head.weight, Weights(seed=7).head.weight)


def test_command_line_takes_a_factory_and_a_file_of_ids(checkpoints, cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("code")
    (directory / "neighbor_module.py").write_text("from plain_models import Decoder, Weights")
    (directory / "model.py").write_text("from neighbor_module import *\ndef build_model(): return Decoder(Weights())")
    np.save(directory / "ids.npy", IDS.numpy())
    options = ["--architecture", f"{directory}/model.py:build_model", "--data", directory / "ids.npy"]
    status, _, error = cli("heads", checkpoints, *options, "--special-ids", "0", "--out", directory / "run")
    assert status == 0, error
    expected = cutaway.heads(Decoder(Weights(seed=200)), IDS, special_ids=[0]).tables["heads"].score
    np.testing.assert_allclose(cutaway.open_run(directory / "run").tables["heads"].query("step == 200").score, expected)


def test_tracker_measures_a_training_module_on_a_loader(tmp_path):
    module, loader = Decoder(Weights()), DataLoader(IDS, 2, shuffle=True)
    tracker = cutaway.Tracker(cutaway.lesion, data=loader, experiments=["delete"], out=tmp_path)
    optimizer, expected = torch.optim.SGD(module.parameters(), 0.1), []
    for step, ids in enumerate(loader):
        tracker(module, step)
        expected.append(compute_next_token_loss(module, IDS))
        F.cross_entropy(module(ids)[:, :-1].mT, ids[:, 1:]).backward()
        optimizer.step()
    np.testing.assert_allclose(cutaway.open_run(tmp_path).tables["deletions"].query("block == -1").loss, expected, 1e-5)
