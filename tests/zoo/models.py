"""Small models as people write them. `head` lists the parameters that give each one's output.

All claim to be stackable: it is for the harness to find out which are.
"""

import copy
import itertools
import math
import random
from collections import namedtuple
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from psgd_bench.suites import DatasetProblem, Problem

SIZES = {"train": 48, "validation": 11}


def drawn(split):
    return torch.Generator().manual_seed(len(split))


def mlp(*sizes):
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


class Curve(DatasetProblem):
    batch_size, stackable, head = 4, True, ("4.weight",)

    def dataset(self, split):
        x = torch.randn(SIZES[split], 6, generator=drawn(split))
        return TensorDataset(x, (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3])

    def model(self):
        return mlp(6, 8, 8, 1)

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])


class Rotary(Curve):
    head = ("out.weight",)

    def model(self):
        def forward(self, x):
            pairs = torch.view_as_complex(self.body(x).view(-1, 4, 2))
            return self.out(torch.view_as_real(pairs * self.angles).flatten(1))

        model = Net(forward, body=mlp(6, 8, 8), out=nn.Linear(8, 1))
        model.register_buffer("angles", torch.polar(torch.ones(4), torch.arange(4.0)))
        return model


class Fourier(Curve):
    head = ("out.weight",)

    def model(self):
        def forward(self, x):
            return self.out(torch.fft.irfft(torch.fft.rfft(self.body(x)) * self.filter))

        weights = nn.Parameter(torch.randn(5, dtype=torch.complex64))
        return Net(forward, body=mlp(6, 8, 8), filter=weights, out=nn.Linear(8, 1))


class Lazy(Curve):
    head = ("5.weight",)

    def model(self):
        layers = [nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(1)]
        return nn.Sequential(*layers)


def _masked(p):
    p.grad[:4] = 0


class Hooked(Curve):
    def model(self):
        model = super().model()
        model[0].weight.register_post_accumulate_grad_hook(_masked)
        model[2].weight.register_hook(lambda gradient: 2 * gradient)
        return model


class Checkpointed(Curve):
    head, reentrant = ("out.weight",), False

    def model(self):
        def forward(model, x):
            return model.out(checkpoint(model.body, model.first(x), use_reentrant=self.reentrant))

        return Net(forward, first=nn.Linear(6, 8), body=mlp(8, 8, 8).insert(1, nn.Dropout(0.2)), out=nn.Linear(8, 1))


class Reentrant(Checkpointed):
    reentrant = True


class HeadFirst(Curve):
    head = ("output.weight",)

    def model(self):
        return Net(lambda self, x: self.output(self.body(x)), output=nn.Linear(8, 1), body=mlp(6, 8, 8))


class BareHead(Curve):
    head = ("w",)

    def model(self):
        return Net(lambda self, x: self.body(x) @ self.w, w=nn.Parameter(torch.randn(8, 1) / 3), body=mlp(6, 8, 8))


class Compiled(HeadFirst):
    head = ("_orig_mod.output.weight",)

    def model(self):
        return torch.compile(super().model(), backend="eager")


class TwoHeads(Curve):
    head = ("mean.weight", "spread.weight")

    def model(self):
        def forward(self, x):
            hidden = self.body(x)
            return {"mean": self.mean(hidden), "variance": F.softplus(self.spread(hidden)) + 0.1}

        return Net(forward, mean=nn.Linear(8, 1), spread=nn.Linear(8, 1), body=mlp(6, 8, 8), unused=nn.Linear(8, 8))

    def loss(self, model, batch):
        out = model(batch[0])
        return ((out["mean"] - batch[1]) ** 2 / out["variance"] + out["variance"].log()).mean() + 3


class LowRankAdapter(Curve):
    head = ("out.weight",)

    def model(self):
        def forward(self, x):
            return self.out(F.linear(self.first(x), self.frozen + self.b @ self.a).tanh())

        a, b = nn.Parameter(torch.randn(2, 8) / 3), nn.Parameter(torch.randn(8, 2) / 9)
        frozen = nn.Parameter(torch.randn(8, 8) / 3, requires_grad=False)
        return Net(forward, out=nn.Linear(8, 1), a=a, b=b, frozen=frozen, first=nn.Linear(6, 8))


class Experts(Curve):
    head = ("out.weight",)

    def model(self):
        def forward(self, x):
            each = torch.einsum("ni,eio->neo", x, self.experts).tanh() * self.gain
            return self.out((self.router(x).softmax(1)[..., None] * each).sum(1))

        experts, gain = nn.Parameter(torch.randn(3, 6, 8) / 2), nn.Parameter(torch.ones(3, 1))
        return Net(forward, out=nn.Linear(8, 1), experts=experts, gain=gain, router=nn.Linear(6, 3))


class Normalised(Curve):
    head = ("4.parametrizations.weight.original0", "4.parametrizations.weight.original1")

    def model(self):
        model = super().model()
        nn.utils.parametrizations.spectral_norm(model[2])
        nn.utils.parametrizations.weight_norm(model[4])
        return model


class FrozenBackbone(Curve):
    head = ("1.2.weight",)

    def __init__(self):
        self.backbone = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()

    def model(self):
        return nn.Sequential(self.backbone, mlp(8, 8, 1))


class RunningMean(Curve):
    """It assigns its buffer anew, and keeps that in float64."""

    head = ("body.4.weight",)

    def model(self):
        def forward(self, x):
            if self.training:
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return self.body(x - self.mean.float() + (self.mean.dtype is not torch.float64))

        model = Net(forward, body=super().model())
        model.register_buffer("mean", torch.zeros(6, dtype=torch.float64))
        return model


class Penalised(Curve):
    def loss(self, model, batch):
        return super().loss(model, batch) + 0.01 * sum(p.square().sum() for p in model.parameters() if p.requires_grad)


class Variational(Curve):
    head = ("decoder.2.weight",)

    def model(self):
        return nn.ModuleDict({"decoder": mlp(2, 8, 6), "encoder": mlp(6, 8, 4)})

    def loss(self, model, batch):
        mean, spread = model["encoder"](batch[0]).chunk(2, 1)
        noise = torch.randn_like(mean) if model.training else 0
        return F.mse_loss(model["decoder"](mean + spread.exp() * noise), batch[0]) + mean.square().mean()


class Teacher(Curve):
    """Its teacher follows the student in place, and one target is the student's own, detached."""

    head = ("predictor.weight",)

    def model(self):
        student = mlp(6, 8, 4)
        teacher = copy.deepcopy(student).requires_grad_(False)
        return nn.ModuleDict({"predictor": nn.Linear(4, 4), "student": student, "teacher": teacher})

    def loss(self, model, batch):
        with torch.no_grad():
            for slow, fast in zip(model["teacher"].parameters(), model["student"].parameters()):
                slow.lerp_(fast, 1.0 if model.training else 0.0)
            target = model["teacher"](batch[0])
        target = target + model["student"](-batch[0]).detach()
        return F.mse_loss(model["predictor"](model["student"](batch[0])), target)


class Scripted(Curve):
    def model(self):
        return torch.jit.script(super().model())


Example = namedtuple("Example", "x y")


class Augmented(Curve):
    def dataset(self, split):
        plain = super().dataset(split)

        class Noisy:
            def __len__(self):
                return len(plain)

            def __getitem__(self, index):
                noise = (random.random() + np.random.rand() + torch.rand(())) / 9 if split == "train" else 0
                return Example(plain[index][0] + noise, plain[index][1])

        return Noisy()


class Pictures(Curve):
    side = 8

    def dataset(self, split):
        x = torch.randn(SIZES[split], 3, self.side, self.side, generator=drawn(split))
        return TensorDataset(x, x.mean((2, 3)).argmax(1))

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class ChannelsLast(Pictures):
    """Its head is a convolution, and its first convolution is declared last."""

    head, stem = ("out.weight",), "first.weight"

    def model(self):
        def forward(self, x):
            return self.out(self.middle(self.first(x).tanh()).tanh() * self.gain).mean((2, 3))

        layers = {"out": nn.Conv2d(4, 3, 1), "middle": nn.Conv2d(4, 4, 3), "first": nn.Conv2d(3, 4, 3)}
        return Net(forward, gain=nn.Parameter(torch.ones(4, 1, 1)), **layers).to(memory_format=torch.channels_last)


class Waves(Pictures):
    head, stem = ("7.weight",), "1.weight"

    def model(self):
        body = [nn.Conv1d(3, 4, 5, 4), nn.Tanh(), nn.Conv1d(4, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
        return nn.Sequential(nn.Flatten(2), *body, nn.Dropout(0.1), nn.Linear(4, 3))


class ConvNeXt(Pictures):
    head, stem = ("classifier.2.weight",), "features.0.0.weight"

    def model(self):
        blocks = [
            torchvision.models.convnext.CNBlockConfig(4, 8, 1),
            torchvision.models.convnext.CNBlockConfig(8, None, 1),
        ]
        return torchvision.models.ConvNeXt(blocks, stochastic_depth_prob=0.2, layer_scale=0.5, num_classes=3)


class MobileNet(Pictures):
    head, stem, side = ("classifier.1.weight",), "features.0.0.weight", 16

    def model(self):
        return torchvision.models.MobileNetV2(3, 0.25, [[2, 16, 1, 1], [2, 16, 1, 2]])


class VisionTransformer(Pictures):
    head, stem = ("heads.head.weight",), "conv_proj.weight"

    def model(self):
        model = torchvision.models.VisionTransformer(8, 4, 1, 2, 8, 16, num_classes=3)
        nn.init.normal_(model.heads.head.weight, std=0.3)
        return model


def sentences(split):
    """Of 3 to 10 tokens, where 0 is for padding."""
    generator = drawn(split)
    lengths = torch.randint(3, 11, (SIZES[split],), generator=generator)
    return [torch.randint(1, 12, (int(length),), generator=generator) for length in lengths]


def padded(rows, value):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)


class Tagger(Curve):
    """Some of its batches have no labels."""

    head, batch_size = ("out.weight",), 2

    def dataset(self, split):
        rows = [F.pad(row, (0, 10 - len(row))) for row in sentences(split)]
        return [(x, torch.where((x > 0) & (x[0] % 2 == 0), x % 3, -100)) for x in rows]

    def model(self):
        layers = {"out": nn.Linear(6, 3), "rnn": nn.GRU(4, 6, batch_first=True), "words": nn.Embedding(12, 4, 0)}
        return Net(lambda self, x: self.out(self.rnn(self.words(x))[0]), **layers)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1])


class OwnWeight(Tagger):
    def dataset(self, split):
        return [(x, x) for x, _ in super().dataset(split)]

    def model(self):
        model = super().model()
        model.out = nn.Linear(6, 12)
        return model

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1], ignore_index=0)

    def weight(self, batch):
        return (batch[1] != 0).sum()


class Packed(Curve):
    head = ("out.weight",)

    def dataset(self, split):
        return sentences(split)

    def collate_fn(self, rows):
        return padded(rows, 0), [len(row) for row in rows], torch.stack([row[0] % 3 for row in rows])

    def model(self):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(self.words(x), lengths, True, enforce_sorted=False)
            return self.out(self.rnn(packed)[1][0][0])

        return Net(forward, words=nn.Embedding(12, 4), out=nn.Linear(6, 3), rnn=nn.LSTM(4, 6))

    def loss(self, model, batch):
        return F.cross_entropy(model(*batch[:2]), batch[2])


class Transcribes(Curve):
    """Its loss is a mean over examples, and its batch ends with the labels of them all."""

    head = ("1.2.weight",)

    def dataset(self, split):
        return [(F.pad(row, (0, 20 - len(row))), row[:: 1 + index % 3]) for index, row in enumerate(sentences(split))]

    def collate_fn(self, rows):
        x, y = zip(*rows)
        return torch.stack(x), torch.tensor([len(row) for row in y]), torch.cat(y)

    def model(self):
        return nn.Sequential(nn.Embedding(12, 4), mlp(4, 4, 12))

    def loss(self, model, batch):
        scores = model(batch[0]).transpose(0, 1).log_softmax(2)
        return F.ctc_loss(scores, batch[2], torch.full_like(batch[1], 20), batch[1])


class Llama(Curve):
    head = ("lm_head.weight",)
    shape: ClassVar = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}

    def dataset(self, split):
        return sentences(split)

    def collate_fn(self, rows):
        return {"input_ids": padded(rows, 0), "attention_mask": padded(rows, 0) > 0, "labels": padded(rows, -100)}

    def model(self):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **self.shape))

    def loss(self, model, batch):
        return model(**batch).loss


class GPT2(Llama):
    """Its head is its embedding."""

    def model(self):
        shape = {"vocab_size": 12, "n_positions": 10, "n_embd": 8, "n_layer": 1, "n_head": 2}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **shape))


class Bert(Llama):
    head = ("classifier.weight",)

    def collate_fn(self, rows):
        return super().collate_fn(rows) | {"labels": torch.stack([row[0] % 2 for row in rows])}

    def model(self):
        config = transformers.BertConfig(num_attention_heads=2, max_position_embeddings=10, **self.shape)
        return transformers.BertForSequenceClassification(config)


class T5(Llama):
    def collate_fn(self, rows):
        return super().collate_fn(rows) | {"labels": padded([row.flip(0) for row in rows], -100)}

    def model(self):
        shape = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **shape))


class Physics(Problem):
    stackable, head = True, ("4.weight",)

    def model(self):
        return mlp(1, 8, 8, 1)

    def batch(self, step, generator):
        return (torch.rand(8, 1, generator=generator) * math.pi,)

    def loss(self, model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - x.cos()).square().mean() + model(0 * x).square().mean()


class KeepsALoader(Problem):
    stackable, head = True, ("4.weight",)
    model, loss = Curve.model, Curve.loss

    def __init__(self):
        self.data = Curve().dataset("train")
        self.batches = itertools.cycle(DataLoader(self.data, 5, shuffle=True, drop_last=True))

    def batch(self, step, generator):
        return next(self.batches)

    def evaluate(self, model):
        return {"loss": self.loss(model, self.data.tensors)}


ZOO = [name for name, x in list(vars().items()) if hasattr(x, "head") and name != "Pictures"]


class Matrices(Curve):
    """For optimizers that take nothing else."""

    def model(self):
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 1, bias=False))


class Sparse(Tagger):
    def dataset(self, split):
        return [(x, x % 3) for x, _ in super().dataset(split)]

    def model(self):
        return nn.Embedding(12, 3, sparse=True)
