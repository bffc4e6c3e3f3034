"""Maps a dataset's labels to a model's class indices. A directory's sort position is never used as its class index."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from cutaway.data.batching import InputDataset
from cutaway.errors import raise_unless

BINARY_VALUES = {"0", "1", "0.", "1.", "0.0", "1.0"}
NO_TARGET = -1
WORDNET_ID_PATTERN = re.compile(r"n\d{8}(?!\d)")


def map_labels_to_logit_indices(
    labels: Sequence[str],
    model_classes: Sequence[str] | None,
    class_count: int,
    all_labels: Sequence[str] | None = None,
    data_classes: Sequence[str] | None = None,
) -> tuple[list[int], list[str]]:
    """Maps each label to the index of a model's logit.

    Args:
        labels: Per input, a WordNet id, a class name or a class index; "" if it is unlabeled.
        model_classes: The model's class names, if it has any.
        class_count: The number of logits.
        all_labels: The labels of the whole dataset, if `labels` is a sample. They determine how labels are interpreted.
        data_classes: The dataset's class names by index. They are used for a model that has no class names.

    Returns:
        Each label's class index or `NO_TARGET`, and notes on assumptions and unmatched labels.
    """
    distinct_labels, notes = sorted(set(all_labels or labels) - {""}), []
    if model_classes and (
        len(model_classes) != class_count or all(re.fullmatch(r"LABEL_\d+", name) for name in model_classes)
    ):
        model_classes = None
    index_by_label = match_labels_by_name(
        distinct_labels, model_classes or [f"LABEL_{index}" for index in range(class_count)]
    )
    integers = {label: int(label) for label in distinct_labels if re.fullmatch(r"-?[0-9]+", label)}
    nonnegative = {label: value for label, value in integers.items() if value >= 0}  # -1 and -100 mean unlabeled
    if not index_by_label and model_classes is None and data_classes and len(data_classes) == class_count:
        index_by_label = {name.strip(): index for index, name in enumerate(data_classes)}
    elif len(index_by_label) < len(nonnegative) and len(integers) == len(distinct_labels):
        min_label, max_label = min(nonnegative.values()), max(nonnegative.values())
        # If the model has class names, the ranges must be equal: CIFAR's 0 to 9 are not ImageNet's first ten classes.
        # They must also be equal if a label is negative: with the labels -1, 0, 1 for three classes, -1 is a class.
        if (min_label, max_label) == (0, class_count - 1) or (
            model_classes is None and max_label < class_count and nonnegative == integers
        ):
            index_by_label = nonnegative
            notes.append(
                f"The labels are integers, {min_label} to {max_label}, and are interpreted as the model's class "
                f"indices, 0 to {class_count - 1}."
            )
    targets = [index_by_label.get(label, NO_TARGET) for label in labels]
    unmatched = ", ".join([repr(label) for label in distinct_labels if label not in index_by_label][:3])
    if not index_by_label:
        notes.append(
            f"No label ({unmatched}) matches one of the model's {class_count:,} classes, so accuracy and loss are "
            "missing."
        )
    elif excluded_count := targets.count(NO_TARGET):
        notes.append(
            f"Accuracy and loss exclude {excluded_count:,} of {len(labels):,} inputs, whose labels are missing or "
            f"match no single class of the model{f' ({unmatched})' if unmatched else ''}."
        )
    return targets, notes


def match_labels_by_name(labels: Sequence[str], class_names: Sequence[str]) -> dict[str, int]:
    """Maps labels to class indices by WordNet id, then by full name, then by synonym. Ambiguous labels are omitted."""
    indices_by_name, indices_by_synonym = defaultdict(set), defaultdict(set)
    for index, name in enumerate(class_names):
        indices_by_name[normalize_class_name(name)].add(index)
        for synonym in name.split(","):
            indices_by_synonym[normalize_class_name(synonym)].add(index)
    index_by_wordnet_id = map_wordnet_ids(class_names) if any(map(WORDNET_ID_PATTERN.match, labels)) else {}
    index_by_label = {}
    for label in labels:
        wordnet_id = match.group() if (match := WORDNET_ID_PATTERN.match(label)) else ""
        candidates = (
            {index_by_wordnet_id[wordnet_id]}
            if wordnet_id in index_by_wordnet_id
            else indices_by_name[normalize_class_name(label)] or indices_by_synonym[normalize_class_name(label)]
        )
        if len(candidates) == 1:
            index_by_label[label] = min(candidates)
    return index_by_label


def map_wordnet_ids(class_names: Sequence[str]) -> dict[str, int]:
    """Maps ImageNet's WordNet ids to indices into `class_names`, which may be reordered or a subset."""
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo()
    wordnet_ids, descriptions = imagenet.label_names(), imagenet.label_descriptions()
    match_count = sum(
        normalize_class_name(name.split(",")[0]) == normalize_class_name(description.split(",")[0])
        for name, description in zip(class_names, descriptions, strict=False)
    )
    # Libraries spell a few of the names differently.
    if len(class_names) == len(wordnet_ids) and match_count >= 0.9 * len(wordnet_ids):
        return {wordnet_id: index for index, wordnet_id in enumerate(wordnet_ids)}
    # Otherwise the full description must match, since a name such as "crane" is ambiguous.
    model_names = [normalize_class_name(name) for name in class_names]
    imagenet_names = [normalize_class_name(description) for description in descriptions]
    description_matches = {
        wordnet_id: model_names.index(name)
        for wordnet_id, name in zip(wordnet_ids, imagenet_names, strict=True)
        if model_names.count(name) == imagenet_names.count(name) == 1
    }
    return description_matches | {
        match.group(): index for index, name in enumerate(class_names) if (match := WORDNET_ID_PATTERN.match(name))
    }


def normalize_class_name(name: str) -> str:
    return " ".join(re.sub(r"[_,\-]", " ", unicodedata.normalize("NFKC", name)).casefold().split())


def parse_label_sets(
    data: InputDataset, model_classes: Sequence[str] | None, class_count: int
) -> tuple[Tensor, list[str]]:
    """Returns (input, class) multi-hot targets for a multi-label model, and notes.

    A label is one class, several separated by commas, semicolons or bars, or a 0 or 1 for every class. An input with a
    blank label, or with a class that the model lacks, gets NaN.
    """
    labels, class_names = data.labels or [], set(model_classes or ())

    def split_label(label: str) -> list[str]:
        names = [label] if label in class_names else re.split(r"[,;|]|(?<=[\d'.])\s+(?=[\d'])", label.strip("[]() "))
        return [stripped for name in names if (stripped := name.strip(" '\""))]

    rows = list(map(split_label, labels))
    if all(len(row) in (0, class_count) for row in rows) and {name for row in rows for name in row} <= BINARY_VALUES:
        return parse_values(data, model_classes, class_count)
    names = sorted({name for label in data.all_labels or labels for name in split_label(label)})
    classes, notes = map_labels_to_logit_indices(names, model_classes, class_count, None, data.class_names)
    class_by_name, targets = dict(zip(names, classes, strict=True)), torch.zeros(len(rows), class_count)
    for target, label, row in zip(targets, labels, rows, strict=True):
        indices = [class_by_name[name] for name in row]
        if label and NO_TARGET not in indices:
            target[indices] = 1
        else:
            target[:] = torch.nan
    return targets, notes


def parse_values(data: InputDataset, model_classes: Sequence[str] | None, width: int) -> tuple[Tensor, list[str]]:
    """Returns the labels as (input, `width`) numbers, which are NaN for a blank label. There are no notes."""
    rows = []
    for label in data.labels or ():
        try:
            row = (
                [float(value) for value in re.split(r"[,;|\s]+", label.strip("[]() "))]
                if label
                else [torch.nan] * width
            )
        except ValueError:
            row = []
        raise_unless(len(row) == width, f"Each label in {data.source} must hold {width} numbers, got {label!r:.60}.")
        rows.append(row)
    return torch.tensor(rows), []
