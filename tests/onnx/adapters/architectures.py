"""Small random torch models, of the parts that make a module hard to find in an export."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

WIDTH, WORDS, LENGTH = 8, 12, 4


def linear(random, bias=None):
    layer = nn.Linear(WIDTH, WIDTH, bias=random.random() < 0.6 if bias is None else bias)
    if layer.bias is not None and random.random() < 0.3:
        nn.init.zeros_(layer.bias)  # Exporters store equal tensors once, and drop zeros.
    return layer


class Pair(nn.Module):
    """Two layers whose names look like two calls of one, and that may have one weight."""

    def __init__(self, random):
        super().__init__()
        self.fc, self.fc_1 = linear(random), linear(random)
        if random.random() < 0.4:
            self.fc_1 = linear(random, bias=True)
            self.fc_1.weight = self.fc.weight

    def forward(self, x):
        return self.fc_1(self.fc(x).tanh())


class Twins(nn.Module):
    def __init__(self, random):
        super().__init__()
        self.left, self.right = linear(random), linear(random)
        self.right.weight = self.left.weight

    def forward(self, x):
        return self.right(self.left(x).sin())


class Twice(nn.Module):
    def __init__(self, random):
        super().__init__()
        self.inner = random.choice([linear, Pair, Normed])(random)

    def forward(self, x):
        return self.inner(self.inner(x).tanh())


class Normed(nn.Module):
    def __init__(self, random):
        super().__init__()
        self.norm, self.proj = nn.LayerNorm(WIDTH), Conv1D(WIDTH, WIDTH)
        nn.init.normal_(self.proj.weight, std=0.4)

    def forward(self, x):
        return x + self.proj(self.norm(x))


class Relative(nn.Module):
    """Calls its layer on a constant too, as DeBERTa does."""

    def __init__(self, random):
        super().__init__()
        self.query, self.positions = linear(random), nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, x):
        return self.query(x) * self.query(self.positions).tanh()


class Peeking(nn.Module):
    """Reads its layer's weight itself, and so gets no delta there."""

    def __init__(self, random):
        super().__init__()
        self.dense = linear(random)

    def forward(self, x):
        return nn.functional.linear(self.dense(x).tanh(), self.dense.weight)


class Filters(nn.Module):
    def __init__(self, random):
        super().__init__()
        groups, bias = random.choice([1, 1, 2]), random.random() < 0.5
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=2, dilation=2, groups=groups, bias=bias)
        self.norm = nn.BatchNorm1d(WIDTH) if random.random() < 0.4 else nn.Identity()
        if isinstance(self.norm, nn.BatchNorm1d):
            self.norm.running_var.uniform_(0.2, 3)

    def forward(self, x):
        return self.norm(self.conv(x.transpose(1, 2))).transpose(1, 2)


def nested(random):
    return nn.Sequential(linear(random), nn.Tanh(), nn.Sequential(linear(random)))


class Net(nn.Module):
    def __init__(self, random):
        super().__init__()
        parts = [linear, nested, Pair, Twins, Twice, Normed, Relative, Peeking, Filters, Filters]
        layers = nn.ModuleList(random.choice(parts)(random) for _ in range(random.randint(2, 4)))
        self.body = nn.ModuleDict({"embed": nn.Embedding(WORDS, WIDTH), "layers": layers})
        self.head = nn.Linear(WIDTH, WORDS, bias=random.random() < 0.5)
        if random.random() < 0.5:
            self.head.weight = self.body["embed"].weight

    def forward(self, ids):
        x = self.body["embed"](ids)
        for layer in self.body["layers"]:
            x = layer(x).tanh()
        return self.head(x)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids)


def lora_settings(model, random):
    """For `peft.LoraConfig`: some layers get deltas, and some others are trained whole."""
    modules = dict(model.named_modules())
    layers = (nn.Linear, nn.Embedding, nn.Conv1d, Conv1D)
    names = [name for name, module in modules.items() if isinstance(module, layers)]
    targets = random.sample(names, random.randint(1, len(names)))
    norms = [n for n, m in modules.items() if isinstance(m, nn.LayerNorm | nn.BatchNorm1d)]
    others = [name for name in names + norms if name not in targets]
    settings = {
        "r": random.choice([2, 4]),
        "lora_alpha": random.choice([1, 3]),
        "target_modules": targets,
        "use_rslora": random.random() < 0.3,
        "rank_pattern": {random.choice(targets): 6},
        "alpha_pattern": {random.choice(targets): 2},
        "bias": random.choice(["none", "none", "lora_only", "all"]),
        "modules_to_save": random.sample(others, min(len(others), random.choice([0, 0, 2]))),
    }
    variety = random.random()
    if variety < 0.3 and all(getattr(modules[name], "groups", 1) == 1 for name in targets):
        settings["use_dora"] = True
    elif variety > 0.8 and "body.embed" not in targets:
        settings["lora_bias"] = True
    return settings
