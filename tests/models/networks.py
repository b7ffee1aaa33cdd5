"""Networks, most of them small and with random weights.

Each has a module, its input shapes at some size, and their symbolic axes.
"""

import re

import torch
import transformers
from torch import nn
from torch.nn import functional

from benchmarks.zoo import first_output


def conv(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU):
    padding = [side // 2 for side in size] if isinstance(size, tuple) else size // 2
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        activation(),
    )


def head(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Excite(nn.Sequential):
    def __init__(self, channels):
        super().__init__(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, 6, 1), nn.SiLU(), nn.Conv2d(6, channels, 1), nn.Sigmoid()
        )

    def forward(self, x):
        return x * super().forward(x)


def densenet():
    def dense(channels):
        grow = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), conv(channels, 32, 1), nn.Conv2d(32, 8, 3, padding=1))
        return Branches([nn.Identity(), grow])

    transition = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 1), nn.AvgPool2d(2))
    return nn.Sequential(
        conv(3, 16, 7, 2), nn.MaxPool2d(3, 2, 1), dense(16), dense(24), transition, dense(16), head(24)
    )


def inception():
    def block(channels):
        pooled = nn.Sequential(nn.AvgPool2d(3, 1, 1), conv(channels, 4, 1))
        crossed = nn.Sequential(conv(channels, 8, 1), conv(8, 8, (1, 5)), conv(8, 8, (5, 1)))
        return Branches([conv(channels, 8, 1), nn.Sequential(conv(channels, 8, 1), conv(8, 12, 3)), crossed, pooled])

    return nn.Sequential(conv(3, 16, 3, 2), block(16), nn.MaxPool2d(3, 2, ceil_mode=True), block(32), head(32))


def efficientnet():
    def inverted(inputs, outputs, size, stride):
        wide = 3 * inputs
        depthwise = conv(wide, wide, size, stride, wide, nn.SiLU)
        return (
            conv(inputs, wide, 1, activation=nn.SiLU),
            depthwise,
            Excite(wide),
            conv(wide, outputs, 1, activation=nn.Identity),
        )

    stem = conv(3, 8, 3, 2, activation=nn.Hardswish)
    return nn.Sequential(
        stem, *inverted(8, 16, 3, 2), Residual(*inverted(16, 16, 5, 1)), conv(16, 40, 1, activation=nn.ReLU6), head(40)
    )


WIDTH, HEADS = 64, 2


def split_heads(x):
    return x.reshape(*x.shape[:2], HEADS, WIDTH // HEADS).transpose(1, 2)


class DiTBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation, self.qkv, self.out = (
            nn.Linear(WIDTH, 6 * WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))
        self.norm = nn.LayerNorm(WIDTH, 1e-6, elementwise_affine=False)

    def forward(self, x, condition):
        shift, scale, gate, *later = self.modulation(functional.silu(condition))[:, None].chunk(6, -1)
        q, k, v = map(split_heads, self.qkv(self.norm(x) * (1 + scale) + shift).chunk(3, -1))
        x = x + gate * self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + later[2] * self.mlp(self.norm(x) * (1 + later[1]) + later[0])


class RoformerLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.ffn = nn.Sequential(nn.Linear(WIDTH, WIDTH * 5 // 2), nn.GELU(), nn.Linear(WIDTH * 5 // 2, WIDTH))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        angles = (torch.arange(128)[:, None] * 10000 ** (-torch.arange(16) / 16)).repeat(1, 2)[None, None]
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def turn(self, x):
        first, second = x.chunk(2, -1)
        return x * self.cos[:, :, : x.shape[2]] + torch.cat([-second, first], -1) * self.sin[:, :, : x.shape[2]]

    def forward(self, x):
        q, k, v = (split_heads(project(x)) for project in (self.q, self.k, self.v))
        weights = (self.turn(q) @ self.turn(k).transpose(2, 3) / 32**0.5).softmax(-1)
        x = self.first(x + self.out((weights @ v).transpose(1, 2).flatten(2)))
        return self.second(x + self.ffn(x))


class Cropped(nn.Module):
    """Preprocessing as it is written inside models: a centre crop, padding to a multiple, and a scaled size."""

    def __init__(self):
        super().__init__()
        self.first, self.second = conv(3, 8, 3), nn.Sequential(conv(8, 8, 4, 4), head(8))

    def forward(self, x):
        height, width = x.shape[2:]
        x = functional.interpolate(x, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True)
        x = self.first(functional.pad(x, (0, -width % 4, 0, -height % 4)))
        top, left = (x.shape[2] - 16) // 2, (x.shape[3] - 16) // 2
        return self.second(x[:, :, top : top + 16, left : left + 16])


def wav2vec2():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
    return first_output(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)), "input_values")


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    # With the usual small weights, the result would hardly depend on the image.
    config = transformers.DetrConfig(backbone_config=backbone, d_model=32, num_queries=10, init_std=0.2, **sizes)
    return first_output(transformers.DetrForObjectDetection(config), "pixel_values")


def pretrained_wav2vec2():
    return first_output(transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"), "input_values")


_DETR_NAMES = {
    r"conv_encoder\.": "",
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"\.layer(\d)\.": lambda found: f".encoder.stages.{int(found[1]) - 1}.layers.",
    r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
    r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"out_proj": "o_proj",
    r"\.fc": ".mlp.fc",
}


def pretrained_detr():
    """The checkpoint's backbone is timm's, which needs torchvision. Its weights go into transformers' own ResNet."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    for old, new in _DETR_NAMES.items():
        weights = {re.sub(old, new, name): weight for name, weight in weights.items()}
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model = transformers.DetrForObjectDetection(config)
    model.load_state_dict({name: weight for name, weight in weights.items() if "num_batches" not in name})
    return first_output(model, "pixel_values")


def _sound(batch, size):
    return {"x": (batch, 125 * size)}


def _image(batch, size):
    return {"x": (batch, 3, size, size + 5)}


_IMAGE_AXES, _TOKEN_AXES = {"x": {0: "batch", 2: "height", 3: "width"}}, {"x": {0: "batch", 1: "length"}}
NETWORKS = {
    **{make.__name__: (make, _image, _IMAGE_AXES) for make in (densenet, inception, efficientnet)},
    **{make.__name__: (make, _image, _IMAGE_AXES) for make in (detr, pretrained_detr)},
    **{make.__name__: (make, _sound, _TOKEN_AXES) for make in (wav2vec2, pretrained_wav2vec2)},
    "cropped": (Cropped, _image, _IMAGE_AXES),
    "dit": (
        DiTBlock,
        lambda b, n: {"x": (b, n, WIDTH), "condition": (b, WIDTH)},
        _TOKEN_AXES | {"condition": {0: "batch"}},
    ),
    "roformer": (
        lambda: nn.Sequential(RoformerLayer(), RoformerLayer()),
        lambda b, n: {"x": (b, n, WIDTH)},
        _TOKEN_AXES,
    ),
}


def made(name):
    torch.manual_seed(0)
    model = NETWORKS[name][0]()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.1, 0.5)
    return model
