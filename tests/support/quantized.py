"""Small models, quantized by the real libraries."""

import itertools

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
    """Has a few outliers, as LLM.int8 understands them."""
    return 2 * torch.randn(batch, tokens, WIDTH, generator=torch.Generator().manual_seed(tokens))


def save_flux(folder, **blocks):
    """Writes a small Flux transformer as diffusers does, and as `model.gguf`."""
    import gguf

    from support import models

    model = models.flux_transformer(**blocks)
    model.save_pretrained(folder)
    writer = gguf.GGUFWriter(folder / "model.gguf", "flux")
    kinds = itertools.cycle(gguf.GGMLQuantizationType[kind] for kind in ("Q8_0", "Q4_0", "Q5_1"))
    for name, weight in model.state_dict().items():
        if weight.dim() == 2 and weight.shape[1] % 32 == 0:
            kind = next(kinds)
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_flux(folder, scheme, dtype=torch.float32):
    """The transformer of `save_flux`, quantized as it is loaded. A scheme is torchao's config."""
    import diffusers

    cls = diffusers.FluxTransformer2DModel
    if scheme == "gguf":
        config = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        file = f"{folder}/model.gguf"
        return cls.from_single_file(
            file, config=str(folder), quantization_config=config, dtype=dtype
        )
    if scheme == "quanto":
        config = diffusers.QuantoConfig(weights_dtype="int8")
    else:
        from torchao import quantization

        config = diffusers.TorchAoConfig(getattr(quantization, scheme)())
    return cls.from_pretrained(folder, quantization_config=config, dtype=dtype)


def denoise(model, seed=0, dtype=torch.float32):
    """One step of a transformer of `load_flux`."""
    generator = torch.Generator().manual_seed(seed)
    width = model.config.joint_attention_dim
    shapes = {
        "hidden_states": (1, 24, 16),
        "encoder_hidden_states": (1, 5, width),
        "pooled_projections": (1, width),
        "timestep": (1,),
        "img_ids": (24, 3),
        "txt_ids": (5, 3),
    }
    inputs = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    return model(**{name: tensor.to(dtype) for name, tensor in inputs.items()}).sample
