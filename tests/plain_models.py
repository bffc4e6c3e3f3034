"""One small transformer, written in the styles that researchers use, and a plain computation to compare them with.

Every style is built from the same `Weights`, so it computes the same function as `run_reference`.
"""

import copy
import math

import einops
import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, CONTEXT, WIDTH, HEADS, DEPTH, CLASSES, IMAGE_SIDE, PATCH_SIDE = 19, 12, 16, 2, 3, 5, 16, 4
HEAD_SIZE = WIDTH // HEADS


class LayerWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))


class Weights(nn.Module):
    def __init__(self, reads_images=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.reads_images = reads_images
        self.embedding = (
            nn.Conv2d(3, WIDTH, PATCH_SIDE, PATCH_SIDE) if reads_images else nn.Embedding(VOCABULARY, WIDTH)
        )
        self.class_token = nn.Parameter(torch.randn(WIDTH))
        self.positions = nn.Embedding(1 + (IMAGE_SIDE // PATCH_SIDE) ** 2 if reads_images else CONTEXT, WIDTH)
        self.layers = nn.ModuleList(LayerWeights() for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES if reads_images else VOCABULARY)
        for layer in self.layers:
            layer.qkv.weight.data *= 3


@torch.no_grad()
def run_reference(weights, one_input, *, order=range(DEPTH), zeroed_head=None, post_norm=False):
    """Returns the logits of one input, and its activations by hook point, in the documented layouts."""
    if weights.reads_images:
        stream = torch.cat([weights.class_token[None], weights.embedding(one_input).flatten(1).T])
    else:
        stream = weights.embedding(one_input)
    stream, activations = stream + weights.positions.weight[: len(stream)], {}
    is_hidden = torch.ones(len(stream), len(stream)).triu(1).bool() & (not weights.reads_images)
    for index in order:
        layer, sites = weights.layers[index], {"hook_resid_pre": stream}
        q, k, v = layer.qkv(stream if post_norm else layer.norm1(stream)).view(-1, 3, HEADS, HEAD_SIZE).unbind(1)
        scores = torch.stack([q[:, head] @ k[:, head].T for head in range(HEADS)]) / math.sqrt(HEAD_SIZE)
        pattern = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        z = torch.stack([pattern[head] @ v[:, head] * ((index, head) != zeroed_head) for head in range(HEADS)], 1)
        sites |= {"attn.hook_k": k, "attn.hook_v": v, "attn.hook_pattern": pattern, "attn.hook_z": z}
        sites["hook_attn_out"] = layer.out(z.flatten(1))
        stream = stream + sites["hook_attn_out"]
        stream = layer.norm1(stream) if post_norm else stream
        sites["hook_mlp_out"] = layer.mlp(stream if post_norm else layer.norm2(stream))
        stream = stream + sites["hook_mlp_out"]
        sites["hook_resid_post"] = stream = layer.norm2(stream) if post_norm else stream
        activations |= {f"blocks.{index}.{name}": value for name, value in sites.items()}
    logits = weights.head(weights.norm(stream))
    return logits[0] if weights.reads_images else logits, activations


def make_causal_mask(token_count):
    return torch.ones(token_count, token_count).triu(1).bool()


def copy_linear(weight, bias=None):
    layer = nn.Linear(*reversed(weight.shape), bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def build_torch_attention(layer, **options):
    attention = nn.MultiheadAttention(WIDTH, HEADS, **options)
    attention.in_proj_weight, attention.in_proj_bias = layer.qkv.weight, layer.qkv.bias
    attention.out_proj.load_state_dict(layer.out.state_dict())
    return attention


class FusedAttention(nn.Module):
    def __init__(self, layer, is_causal=True):
        super().__init__()
        self.qkv, self.out, self.is_causal = layer.qkv, layer.out, is_causal

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal).transpose(1, 2).flatten(2))


class Head(nn.Module):
    def __init__(self, layer, head, is_fused):
        super().__init__()
        weights, biases = (tensor.unflatten(0, (3, HEADS, -1))[:, head] for tensor in layer.qkv.parameters())
        self.query, self.key, self.value = map(copy_linear, weights, biases)
        self.register_buffer("tril", torch.ones(CONTEXT, CONTEXT).tril())
        self.is_fused = is_fused

    def forward(self, x):
        if self.is_fused:
            return F.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x), is_causal=True)
        scores = self.query(x) @ self.key(x).transpose(-2, -1) * HEAD_SIZE**-0.5
        scores = scores.masked_fill(self.tril[: x.shape[1], : x.shape[1]] == 0, float("-inf"))
        return F.softmax(scores, dim=-1) @ self.value(x)


class ConcatenatedHeads(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.heads, self.out = nn.ModuleList(Head(layer, head, False) for head in range(HEADS)), layer.out

    def forward(self, x):
        return self.out(torch.cat([head(x) for head in self.heads], -1))


class SummedHeads(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.heads = nn.ModuleList(Head(layer, head, True) for head in range(HEADS))
        self.outs = nn.ModuleList(
            copy_linear(part, layer.out.bias / HEADS) for part in layer.out.weight.chunk(HEADS, 1)
        )

    def forward(self, x):
        return sum(out(head(x)) for head, out in zip(self.heads, self.outs, strict=True))


class EinsumAttention(nn.Module):
    """Bare weight tensors. `layout` orders the axes of the scores: batch, head, query and key."""

    def __init__(self, layer, layout):
        super().__init__()
        self.w_qkv = nn.Parameter(layer.qkv.weight.view(3, HEADS, HEAD_SIZE, WIDTH).clone())
        self.b_qkv = nn.Parameter(layer.qkv.bias.view(3, HEADS, HEAD_SIZE).clone())
        self.w_out, self.b_out = nn.Parameter(layer.out.weight.view(WIDTH, HEADS, HEAD_SIZE).clone()), layer.out.bias
        self.layout = layout

    def forward(self, x):
        q, k, v = (torch.einsum("hcw,btw->bthc", self.w_qkv[index], x) + self.b_qkv[index] for index in range(3))
        mask = einops.rearrange(make_causal_mask(x.shape[1])[None, None], f"b h q k -> {' '.join(self.layout)}")
        scores = torch.einsum(f"bkhc,bqhc->{self.layout}", k, q) / math.sqrt(HEAD_SIZE) - 1e10 * mask
        z = torch.einsum(f"bkhc,{self.layout}->hbqc", [v, scores.softmax(self.layout.index("k"))])
        return einops.einsum(z, self.w_out, "head batch pos size, width head size -> batch pos width") + self.b_out


class MergedHeadsAttention(FusedAttention):
    def forward(self, x):
        q, k, v = einops.rearrange(self.qkv(x), "b n (three h d) -> three (b h) n d", three=3, h=HEADS)
        scores = torch.einsum("... i d, ... j d -> ... i j", q, k) * HEAD_SIZE**-0.5
        pattern = scores.masked_fill(make_causal_mask(x.shape[1]), -torch.finfo(x.dtype).max).softmax(dim=-1)
        z = torch.einsum("b i j, b j d -> b i d", pattern, v)
        return self.out(einops.rearrange(z, "(b h) n d -> b n (h d)", h=HEADS))


class HeadMajorAttention(FusedAttention):
    def forward(self, x):
        q, k, v = (torch.cat(part.split(HEAD_SIZE, 2)) for part in self.qkv(x).chunk(3, 2))
        scores = (q.bmm(k.mT) / math.sqrt(HEAD_SIZE)).masked_fill(make_causal_mask(x.shape[1]), -torch.inf)
        return self.out(torch.cat(scores.softmax(2).bmm(v).split(len(x)), 2))


class Block(nn.Module):
    def __init__(self, layer, attention):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = layer.norm1, attention, layer.norm2, layer.mlp

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    """Embeds, runs `run_blocks`, and unembeds."""

    def __init__(self, weights, build_attention=FusedAttention):
        super().__init__()
        self.embedding, self.positions = weights.embedding, weights.positions
        self.blocks = self.build_blocks(weights.layers, build_attention)
        self.norm, self.head = weights.norm, weights.head

    def build_blocks(self, layers, build_attention):
        return nn.Sequential(*(Block(layer, build_attention(layer)) for layer in layers))

    def embed(self, ids):
        return self.embedding(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))

    def run_blocks(self, x):
        return self.blocks(x)

    def forward(self, idx):
        return self.head(self.norm(self.run_blocks(self.embed(idx))))


class NanoGpt(Decoder):
    def forward(self, idx, targets=None):
        assert idx.shape[1] <= CONTEXT
        x = self.norm(self.run_blocks(self.embed(idx)))
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class BareTables(Decoder):
    def __init__(self, weights, layout):
        super().__init__(weights, lambda layer: EinsumAttention(layer, layout))
        del self.embedding, self.positions
        self.w_embed, self.w_position = nn.Parameter(weights.embedding.weight.T.clone()), weights.positions.weight

    def embed(self, ids):
        return torch.einsum("wbt->btw", self.w_embed[:, ids]) + self.w_position[: ids.shape[1]]


class TorchEncoder(Decoder):
    batch_first = False

    def build_blocks(self, layers, build_attention):
        options = {"activation": "gelu", "norm_first": True, "batch_first": self.batch_first}
        encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 40, **options), DEPTH, enable_nested_tensor=False
        )
        for target, layer in zip(encoder.layers, layers, strict=True):
            target.self_attn = build_torch_attention(layer, batch_first=self.batch_first)
            target.norm1, target.norm2, (target.linear1, _, target.linear2) = layer.norm1, layer.norm2, layer.mlp
        return encoder

    def run_blocks(self, x):
        return self.blocks(x.transpose(0, 1), make_causal_mask(x.shape[1])).transpose(0, 1)


class BatchFirstTorchEncoder(TorchEncoder):
    batch_first = True

    def forward(self, src, src_key_padding_mask):
        x = self.blocks(self.embed(src), make_causal_mask(src.shape[1]), src_key_padding_mask)
        return {"hidden": x, "logits": self.head(self.norm(x))}


class SequenceFirstInputs(TorchEncoder):
    def forward(self, src):
        x = self.embedding(src) + self.positions.weight[: len(src), None]
        return F.log_softmax(self.head(self.norm(self.blocks(x, make_causal_mask(len(src))))), -1)


class ParentResidual(Decoder):
    def build_blocks(self, layers, build_attention):
        return nn.ModuleList(
            nn.ModuleList([nn.Sequential(layer.norm1, build_attention(layer)), nn.Sequential(layer.norm2, layer.mlp)])
            for layer in layers
        )

    def run_blocks(self, x):
        for attention, mlp in self.blocks:
            x = attention(x) + x
            x = mlp(x) + x
        return x


class PostNormLists(Decoder):
    """Sequence-first and post-norm, with a list for each kind of module."""

    def build_blocks(self, layers, build_attention):
        self.dropout = nn.Dropout(0.1)
        lists = {name: nn.ModuleList(getattr(layer, name) for layer in layers) for name in ("norm1", "norm2", "mlp")}
        return nn.ModuleDict(lists | {"attention": nn.ModuleList(map(build_torch_attention, layers))})

    def run_blocks(self, x):
        x, mask, lists = x.transpose(0, 1), make_causal_mask(x.shape[1]), self.blocks
        for index in range(DEPTH):
            attended, _ = lists.attention[index](x, x, x, attn_mask=mask)
            x = lists.norm1[index](x + self.dropout(attended))
            x = lists.norm2[index](x + self.dropout(lists.mlp[index](x)))
        return x.transpose(0, 1)


class DeferringBlock(Block):
    def forward(self, positions, hidden, residual):
        residual = hidden if residual is None else hidden + residual
        residual = self.attention(self.norm1(residual)) + residual
        return self.mlp(self.norm2(residual)), residual


class DeferredResidual(Decoder):
    def build_blocks(self, layers, build_attention):
        return nn.ModuleList(DeferringBlock(layer, build_attention(layer)) for layer in layers)

    def run_blocks(self, x):
        residual = None
        for block in self.blocks:
            x, residual = block(torch.arange(x.shape[1]), x, residual)
        return x + residual


class NamedBlocks(Decoder):
    def build_blocks(self, layers, build_attention):
        self.first, self.second, self.third = super().build_blocks(layers, build_attention)

    def run_blocks(self, x):
        return self.third(self.second(self.first(x)))


class TrainingWrapper(nn.Module):
    """Like a LightningModule that defines no `forward`."""

    def __init__(self, weights):
        super().__init__()
        self.net, self.loss = Decoder(weights), nn.CrossEntropyLoss()

    def training_step(self, ids):
        return self.loss(self.net(ids)[:, :-1].mT, ids[:, 1:])


class BatchDictWrapper(TrainingWrapper):
    def forward(self, batch):
        logits = self.net(batch["input_ids"])
        return self.loss(logits[:, :-1].mT, batch["input_ids"][:, 1:]), logits.softmax(-1)


def build_compiled_blocks(weights):
    module = Decoder(weights)
    module.blocks = nn.Sequential(*(torch.compile(block, backend="eager") for block in module.blocks))
    module.compile(backend="eager")
    return module


class ClipBlock(Block):
    def forward(self, x):
        normalized = self.norm1(x)
        x = x + self.attention(normalized, normalized, normalized, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


class ClipVit(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.conv1, self.class_embedding = weights.embedding, weights.class_token
        self.positional_embedding, self.ln_post, self.classifier = weights.positions.weight, weights.norm, weights.head
        self.resblocks = nn.Sequential(*(ClipBlock(layer, build_torch_attention(layer)) for layer in weights.layers))

    def forward(self, x):
        x = self.conv1(x).flatten(2).permute(0, 2, 1)
        x = torch.cat([self.class_embedding.expand(len(x), 1, -1), x], 1) + self.positional_embedding
        return self.classifier(self.ln_post(self.resblocks(x.permute(1, 0, 2)).permute(1, 0, 2)[:, 0]))


class LinearPatchVit(nn.Module):
    """Patches by `rearrange` and a linear layer, and a parent that adds the residuals."""

    def __init__(self, weights):
        super().__init__()
        self.to_patch = copy_linear(weights.embedding.weight.flatten(1), weights.embedding.bias)
        self.cls_token, self.pos_embedding = weights.class_token, weights.positions.weight
        self.blocks = ParentResidual.build_blocks(self, weights.layers, lambda layer: FusedAttention(layer, False))
        self.mlp_head = nn.Sequential(weights.norm, weights.head)

    def forward(self, images):
        x = self.to_patch(einops.rearrange(images, "b c (h p) (w q) -> b (h w) (c p q)", p=PATCH_SIDE, q=PATCH_SIDE))
        x = torch.cat([self.cls_token.expand(len(x), 1, -1), x], 1) + self.pos_embedding
        return self.mlp_head(ParentResidual.run_blocks(self, x)[:, 0])


TEXT_STYLES = {
    "nanogpt": NanoGpt,
    "module_per_head": lambda weights: Decoder(weights, ConcatenatedHeads),
    "summed_heads": lambda weights: Decoder(weights, SummedHeads),
    "einsum_weights": lambda weights: BareTables(weights, "bhqk"),
    "einsum_heads_first": lambda weights: BareTables(weights, "hbkq"),
    "einsum_merged_heads": lambda weights: Decoder(weights, MergedHeadsAttention),
    "heads_before_batch": lambda weights: Decoder(weights, HeadMajorAttention),
    "torch_encoder": TorchEncoder,
    "torch_encoder_batch_first": BatchFirstTorchEncoder,
    "sequence_first_inputs": SequenceFirstInputs,
    "parent_residual": ParentResidual,
    "post_norm_lists": PostNormLists,
    "deferred_residual": DeferredResidual,
    "named_blocks": NamedBlocks,
    "training_wrapper": TrainingWrapper,
    "batch_dict_wrapper": BatchDictWrapper,
    "compiled": build_compiled_blocks,
}
IMAGE_STYLES = {"clip_vit": ClipVit, "linear_patch_vit": LinearPatchVit}
STYLES = TEXT_STYLES | IMAGE_STYLES


def build_style(style, seed=0):
    """Returns a module in training mode, and a copy of the weights that it was built from."""
    weights = Weights(style in IMAGE_STYLES, seed)
    return STYLES[style](copy.deepcopy(weights)), weights
