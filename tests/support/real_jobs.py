"""Tiny versions of the jobs that people bring, each with its loss written out by hand."""

import copy
import dataclasses
import functools
import os
import tempfile
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, default_collate

import truestep as ts
from support.jobs import whole

LENGTHS = (2, 3, 9, 9, 5, 8, 4, 7)
SPLITS = {"one batch": [range(8)], "unequal batches": [range(5), range(5, 7), range(7, 8)]}


@dataclasses.dataclass
class RealJob:
    """Eight samples. `by_hand(network, batch)` is the loss of any batch of them.

    Attributes:
        by_sample: Whether the loss is not one of the whole step, but a mean of each batch's.
    """

    network: nn.Module
    samples: list
    by_hand: Callable
    loss: object = None
    collate: Callable = default_collate
    options: dict = dataclasses.field(default_factory=dict)
    by_sample: bool = False

    def batches(self, split):
        return [self.collate([self.samples[i] for i in rows]) for rows in split]

    def expected(self, split):
        """The weights after one step of SGD, and that step's loss."""
        network = copy.deepcopy(self.network)
        held = [m for m in network.modules() if getattr(m, "is_teacher", False)]
        network.train()
        for module in held:
            module.eval()
        split = split if self.by_sample else SPLITS["one batch"]
        pairs = zip(self.batches(split), split, strict=True)
        loss = sum(self.by_hand(network, batch) * len(rows) / 8 for batch, rows in pairs)
        loss.backward()
        sgd(network).step()
        return network.state_dict(), loss.item()

    def trained(self, split, *, ready=False, **options):
        """The weights after one step of the trainer, that step's loss, and the warnings."""
        network, ranks = copy.deepcopy(self.network), int(os.environ.get("WORLD_SIZE", "1"))
        trainer = ts.create_trainer(
            network,
            self.loss,
            sgd(network),
            gradient_accumulation_steps=-(-len(split) // ranks),
            device="cpu",
            **self.options | options,
        )
        loader = DataLoader(self.samples, batch_sampler=split, collate_fn=self.collate)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (summary,) = trainer.train(1, self.batches(split) if ready else loader)
        said = [str(w.message) for w in caught if w.filename.startswith(ts.__path__[0])]
        return whole(network.state_dict()), summary["loss"], said


def sgd(network):
    return torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr=0.1)


def own_loss(network, batch):
    return network(**batch).loss


def token_samples(vocabulary=20, length=9):
    ids = torch.randint(3, vocabulary - 1, (8, length))
    labels = ids.masked_fill(torch.arange(length) >= torch.tensor(LENGTHS)[:, None], -100)
    return [{"input_ids": i, "labels": y} for i, y in zip(ids, labels, strict=True)]


def llama_config():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, initializer_range=0.3, **sizes
    )


def llama():
    import transformers

    return transformers.LlamaForCausalLM(llama_config())


def lora():
    import peft
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        llama().save_pretrained(folder)
        base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])
    return RealJob(peft.get_peft_model(base, config), token_samples(), own_loss)


def prompt_tuning():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return RealJob(peft.get_peft_model(llama(), config), token_samples(), own_loss)


class Preference(nn.Module):
    """DPO. Policy and reference start out equal, so every pair has the same loss at first."""

    def __init__(self):
        super().__init__()
        self.policy = llama()
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)

    def forward(self, input_ids, labels):
        def likelihood(model):
            logits = model(input_ids).logits[:, :-1].mT
            return -F.cross_entropy(logits, labels[:, 1:], reduction="none").sum(1)

        chosen, rejected = (likelihood(self.policy) - likelihood(self.reference)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def chosen_then_rejected(pairs):
    return default_collate([pair[side] for side in (0, 1) for pair in pairs])


def dpo():
    pairs = list(zip(token_samples(), token_samples(), strict=True))
    return RealJob(Preference(), pairs, lambda n, batch: n(**batch), collate=chosen_then_rejected)


def ctc(reduction):
    import transformers

    rates = ("hidden", "activation", "attention", "final")
    config = transformers.Wav2Vec2Config(
        **{f"{name}_dropout": 0 for name in rates},
        conv_dim=(4, 4),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        vocab_size=20,
        num_hidden_layers=1,
        layerdrop=0,
        mask_time_prob=0,
        ctc_loss_reduction=reduction,
    )
    samples = [{"input_values": torch.randn(160), "labels": s["labels"]} for s in token_samples()]
    return RealJob(transformers.Wav2Vec2ForCTC(config), samples, own_loss)


def llava():
    import transformers

    vision = transformers.CLIPVisionConfig(
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=2,
        image_size=8,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=llama_config(), image_token_index=19, image_seq_length=1
    )
    samples = token_samples()
    for sample in samples:
        sample["input_ids"][0], sample["pixel_values"] = 19, torch.randn(3, 8, 8)
    return RealJob(transformers.LlavaForConditionalGeneration(config), samples, own_loss)


def trocr():
    import transformers

    encoder = transformers.ViTConfig(
        hidden_size=8,
        intermediate_size=8,
        num_attention_heads=2,
        num_hidden_layers=1,
        image_size=8,
        patch_size=4,
    )
    decoder = transformers.TrOCRConfig(
        d_model=8,
        decoder_ffn_dim=8,
        decoder_attention_heads=2,
        vocab_size=20,
        decoder_layers=1,
        dropout=0.0,
        init_std=0.3,
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = 0, 1
    samples = [
        {"pixel_values": torch.randn(3, 8, 8), "labels": s["labels"]} for s in token_samples()
    ]
    return RealJob(transformers.VisionEncoderDecoderModel(config), samples, own_loss)


def detector_network():
    """It samples every anchor and proposal, so that its loss is the same in every pass."""
    from torchvision.models.detection import FasterRCNN, faster_rcnn
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    return FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
    )


def as_lists(samples):
    return tuple(map(list, zip(*samples, strict=True)))


def detector():
    samples = []
    for boxes in (0, 5, 2, 1, 3, 0, 2, 1):
        corners = torch.rand(boxes, 2) * 14
        target = {
            "boxes": torch.cat([corners, corners + 16], 1),
            "labels": torch.ones(boxes).long(),
        }
        samples.append((torch.rand(3, 32, 32), target))

    def by_hand(network, batch):
        return sum(network(*batch).values())

    by_images = {"loss_weight": lambda batch: len(batch[0])}
    return RealJob(detector_network(), samples, by_hand, None, as_lists, by_images, by_sample=True)


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    graph_of_node: torch.Tensor
    y: torch.Tensor


def join_graphs(samples):
    nodes, y = zip(*samples, strict=True)
    owners = torch.arange(len(nodes)).repeat_interleave(torch.tensor(list(map(len, nodes))))
    return Graphs(torch.cat(nodes), owners, torch.stack(y))


def graph_loss(network, batch):
    pooled = torch.zeros(len(batch.y), 1).index_add(0, batch.graph_of_node, network(batch.nodes))
    return F.mse_loss(pooled, batch.y)


def graphs():
    samples = [(torch.randn(nodes, 3), torch.randn(1)) for nodes in LENGTHS]
    return RealJob(nn.Linear(3, 1), samples, graph_loss, ts.Objective(graph_loss), join_graphs)


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class OwnLoss(nn.Linear):
    def forward(self, batch):
        return F.mse_loss(super().forward(batch.x), batch.y)


def as_pair(samples):
    return Pair(*default_collate(samples))


def dataclass_batches():
    samples = [(torch.randn(3), torch.randn(1)) for _ in range(8)]
    return RealJob(OwnLoss(3, 1), samples, lambda network, batch: network(batch), None, as_pair)


class MeanOverTime(nn.Linear):
    def forward(self, packed):
        padded, lengths = pad_packed_sequence(packed)
        return super().forward(padded.sum(0) / lengths[:, None])


def packed(samples):
    sequences, y = zip(*samples, strict=True)
    return pack_sequence(sequences, enforce_sorted=False), torch.stack(y)


def packed_sequences():
    def by_hand(network, batch):
        return F.l1_loss(network(batch[0]), batch[1])

    samples = [(torch.randn(length, 3), torch.randn(1)) for length in LENGTHS]
    return RealJob(MeanOverTime(3, 1), samples, by_hand, F.l1_loss, packed)


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(3, 2)
        self.teacher = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
        self.teacher.eval().requires_grad_(False).is_teacher = True

    def forward(self, x):
        return F.mse_loss(self.student(x), self.teacher(x))


def distillation():
    return RealJob(Distilled(), list(torch.randn(8, 3)), lambda network, x: network(x))


class TwoTowers(nn.Module):
    def __init__(self, between=nn.Tanh):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(3, 6), between(), nn.Linear(6, 4))
        self.right = nn.Linear(5, 4)
        self.sharpness = nn.Parameter(torch.tensor(1.0))


def encode_pair(network, batch):
    return network.left(batch[0]), network.right(batch[1])


def info_nce(network, left, right):
    logits = F.normalize(left) @ F.normalize(right).T * network.sharpness.exp()
    return F.cross_entropy(logits, torch.arange(len(logits)))


def contrastive_loss(network, batch):
    return info_nce(network, *encode_pair(network, batch))


def contrastive():
    samples = [(torch.randn(3), torch.randn(5)) for _ in range(8)]
    return RealJob(TwoTowers(), samples, contrastive_loss, ts.WholeStep(encode_pair, info_nce))


def two_terms(network, batch):
    x, tags, y = batch
    output = network(x)
    return {"tags": F.cross_entropy(output.mT, tags), "y": F.mse_loss(output.mean((1, 2)), y)}


def terms_with_their_own_counts(count):
    tags = [sample["labels"].clamp(max=3) for sample in token_samples()]
    samples = [(torch.randn(9, 3), own, torch.randn(())) for own in tags]
    objective = ts.Objective(two_terms, count=count)
    return RealJob(nn.Linear(3, 4), samples, lambda *a: sum(two_terms(*a).values()), objective)


def masked(network, x):
    chosen = x[..., 0] > 0.5
    errors = (network(x) - x).square().sum(2)
    return ts.Loss((errors * chosen).sum() / chosen.sum(), chosen.sum())


def late_count():
    samples = list(torch.randn(8, 6, 3))
    samples[7][:, 0] = 0  # Alone in its batch, it has a count of 0 and a mean of NaN.
    return RealJob(nn.Linear(3, 3), samples, lambda *a: masked(*a).value, ts.Objective(masked))


def tags_in(batch):
    return (batch[1] != -100).sum()


JOBS = {
    "LoRA": lora,
    "prompt tuning": prompt_tuning,
    "DPO": dpo,
    "CTC, mean": functools.partial(ctc, "mean"),
    "CTC, sum": functools.partial(ctc, "sum"),
    "Llava": llava,
    "TrOCR": trocr,
    "Faster R-CNN": detector,
    "graphs": graphs,
    "dataclass": dataclass_batches,
    "packed sequences": packed_sequences,
    "distillation": distillation,
    "InfoNCE": contrastive,
    "terms, measured": functools.partial(terms_with_their_own_counts, "auto"),
    "terms, declared": functools.partial(
        terms_with_their_own_counts, {"tags": tags_in, "y": "samples"}
    ),
    "terms, one declared": functools.partial(
        terms_with_their_own_counts, {"tags": "auto", "y": "samples"}
    ),
    "late count": late_count,
}


@functools.cache
def job(name):
    torch.manual_seed(0)
    return JOBS[name]()


def train_all(strategies):
    """On this rank, every job under each strategy."""
    split = SPLITS["unequal batches"]
    return {(n, s): job(n).trained(split, strategy=s) for n in JOBS for s in strategies}
