"""Small models, quantized by the real libraries."""

import torch
from torch import nn

WIDTH = 64


def _torchao(name, **options):
    def quantize(layers):
        from torchao import quantization

        quantization.quantize_(layers, getattr(quantization, name)(**options))

    return quantize


def _float8_activations(layers):
    """What torchao's config makes. The config itself insists on a GPU."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerTensor
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    options = {"granularity": PerTensor(), "mm_config": Float8MMConfig(use_fast_accum=True)}
    activations = QuantizeTensorToFloat8Kwargs(**options)
    weight = Float8Tensor.from_hp(layers[0].weight, act_quant_kwargs=activations, **options)
    layers[0].weight = nn.Parameter(weight, requires_grad=False)


def _gguf(kind):
    def quantize(layers):
        import gguf
        from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

        quant_type = gguf.GGMLQuantizationType[kind]
        data = torch.from_numpy(gguf.quantize(layers[0].weight.numpy(), quant_type))
        layer = GGUFLinear(WIDTH, WIDTH, True, compute_dtype=torch.float32)
        layer.weight, layer.bias = GGUFParameter(data, quant_type=quant_type), layers[0].bias
        layers[0] = layer

    return quantize


def _bitsandbytes(name, **options):
    def quantize(layers):
        import bitsandbytes

        layer = getattr(bitsandbytes.nn, name)(WIDTH, WIDTH, **options)
        layer.load_state_dict(layers[0].state_dict())
        layers[0] = layer.to("cpu")

    return quantize


def _quanto(weights):
    def quantize(layers):
        from optimum import quanto

        quanto.quantize(layers, weights=weights)
        quanto.freeze(layers)

    return quantize


SCHEMES = {
    "int8": _torchao("Int8WeightOnlyConfig"),
    "float8": _torchao("Float8WeightOnlyConfig"),
    "int8 activations": _torchao("Int8DynamicActivationInt8WeightConfig"),
    "float8 activations": _float8_activations,
    "intx": _torchao("IntxWeightOnlyConfig"),
    **{kind: _gguf(kind) for kind in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "BF16")},
    "nf4": _bitsandbytes("Linear4bit", quant_type="nf4", compute_dtype=torch.float32),
    "fp4": _bitsandbytes("Linear4bit", compute_dtype=torch.float32, compress_statistics=False),
    "llm.int8": _bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "llm.int8 outliers": _bitsandbytes("Linear8bitLt", has_fp16_weights=False, threshold=6.0),
    **{kind: _quanto(kind) for kind in ("qint8", "qfloat8", "qint4")},
}


class Branches(nn.Module):
    """One layer for each scheme. Each has its own part of the output."""

    def __init__(self, schemes):
        super().__init__()
        self.layers = nn.ModuleList()
        for scheme in schemes:
            layers = nn.Sequential(nn.Linear(WIDTH, WIDTH)).requires_grad_(False)
            SCHEMES[scheme](layers)
            self.layers.append(layers[0])

    def forward(self, hidden):
        return torch.stack([layer(hidden).tanh() for layer in self.layers])


def branches(*schemes, seed=0):
    torch.manual_seed(seed)
    return Branches(schemes).eval()


def hidden(batch=2, tokens=24):
    return torch.randn(batch, tokens, WIDTH, generator=torch.Generator().manual_seed(tokens))
