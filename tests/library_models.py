"""Small models with random weights from transformers, timm, torchvision and diffusers.

Each function in `LIBRARIES` gives a builder for every name. A builder returns a `Case`, or raises
if the model cannot be made small, and downloads nothing.
"""

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn, randn

MOST_PARAMETERS = 40_000_000
BATCH, LENGTH, VOCABULARY, WIDTH = 2, 12, 128, 32


class Case(NamedTuple):
    model: nn.Module
    draw: Callable[[], tuple[tuple, dict]]  # new arguments and keywords, of the same shapes


def _small_enough(make):
    with torch.device("meta"):
        count = sum(weight.numel() for weight in make().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    return make().eval()


@torch.no_grad()
def _first_that_runs(model, *draws):
    for draw in draws:
        args, kwargs = draw()
        try:
            model(*args, **kwargs)
        except Exception:
            if draw is draws[-1]:
                raise
        else:
            return Case(model, draw)


@torch.no_grad()
def _without_repeats(case):
    """Drops each block that keeps its input's shape, and follows one like it that does too."""
    model = copy.deepcopy(case.model)
    keeps_shape = set()

    def note(block, args, result):
        ends = (*args[:1], result)
        if args and all(map(torch.is_tensor, ends)) and args[0].shape == result.shape:
            keeps_shape.add(block)

    def kind(block):
        shapes = [weight.shape for weight in block.parameters()]
        return type(block), shapes, getattr(block, "shift_size", None)

    hooks = [block.register_forward_hook(note) for block in model.modules()]
    args, kwargs = case.draw()
    model(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    for stack in [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]:
        seen = []
        for position, block in reversed(list(enumerate(stack))):
            if block in keeps_shape and any(block.children()):
                if kind(block) in seen:
                    del stack[position]
                seen.append(kind(block))
    try:
        return _first_that_runs(model, case.draw)
    except Exception:  # it counts its blocks
        return case


def _images(*shape):
    return lambda: ((randn(BATCH, *shape),), {})


# transformers

# The most that a key of a configuration may be. The first pattern that matches counts.
_LIMITS = {
    r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth|layers": 2,
    r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads": 2,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels|\w+_lora_rank|rotary_dim": 16,
    r"(\w+_)?(intermediate|ffn|ff|mlp|feedforward)_(hidden_)?(size|dim)\w*|d_ff|d_inner|dff": 64,
    r"(\w+_)?(hidden|embed|embedding|emb|projection)_(size|dim)\w*|d_model|d_embed|n_embd|dim": 32,
    r"num_experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts": 2,
    r"(\w+_)?(num|n)_(local_|routed_)?experts": 4,
    r"n_group|topk_group|n_groups|first_k_dense_replace|n_shared_experts": 1,
    r"(\w+_)?vocab_size\w*": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"sliding_window|(mamba_)?chunk_size": 8,
    r"image_size": 64,
    r"num_frames": 4,
}
_TASKS = ("FOR_CAUSAL_LM", "FOR_MASKED_LM", "FOR_IMAGE_CLASSIFICATION", "FOR_CTC")


def _shrunk(settings, resizes_heads):
    """A configuration's dictionary, with the sizes that are known by name made small."""
    small = {}
    for key, value in settings.items():
        name = str(key)
        most = next((n for pattern, n in _LIMITS.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict):
            value = _shrunk(value, resizes_heads)
        elif type(value) is int and most and (resizes_heads or not re.search("head|rotary", name)):
            value = min(value, most)
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            value = value if value < VOCABULARY else VOCABULARY - 1 - value % 16
        elif name in ("out_features", "out_indices", "stage_names"):  # they follow from the depth
            continue
        elif name == "mrope_section" and resizes_heads:
            pairs = int(8 * settings.get("partial_rotary_factor", 1))
            value = [pairs - 2, 1, 1]
        elif isinstance(value, list) and name == "depths":
            value = [1] * len(value)
        elif isinstance(value, list) and len(value) == settings.get("num_hidden_layers"):
            other = next((item for item in value if item != value[0]), value[0])
            value = [value[0], other][: len(value)]
        small[key] = False if key == "use_cache" else value  # a cache is no pytree
    if small.get("qk_rope_head_dim") and resizes_heads:
        small.pop("qk_head_dim", None)
    return small


def _shallow(settings):
    """As `_shrunk`, but with the widths as they were, for those that must fit each other."""
    small = _shrunk(settings, False)
    stays_small = "layer|block|depth|vocab|token|cache|expert|intermediate"
    for key, value in settings.items():
        if isinstance(value, dict):
            small[key] = _shallow(value)
        elif key in small and not re.search(stays_small, str(key)):
            small[key] = value
    return small


def _tokens():
    mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[1, -int(torch.randint(1, 5, ())) :] = 0
    return {"input_ids": torch.randint(5, 100, (BATCH, LENGTH)), "attention_mask": mask}


def _pixels(config, video=False):
    config = getattr(config, "vision_config", None) or config
    size = getattr(config, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else size
    frames = (getattr(config, "num_frames", 4),) if video else ()
    return randn(BATCH, *frames, getattr(config, "num_channels", 3), *size)


def _transformer_inputs(model):
    """Ways to call it, as its processor's output would be passed: by keyword."""
    config = model.config
    takes = inspect.signature(model.forward).parameters
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_size", 80)
    frames = 2 * getattr(config, "max_source_positions", 16)
    ways = {
        "input_ids pixel_values": lambda: _tokens() | {"pixel_values": _pixels(config)},
        "input_ids": _tokens,
        "pixel_values": lambda: {"pixel_values": _pixels(config)},
        "pixel_values ": lambda: {"pixel_values": _pixels(config, video=True)},
        "input_values": lambda: {"input_values": randn(BATCH, 2000)},
        "input_values ": lambda: {"input_values": randn(BATCH, 1, 2000)},
        "input_features": lambda: {"input_features": randn(BATCH, bins, frames)},
        "input_features ": lambda: {"input_features": randn(BATCH, 32, bins)},
    }

    def draw(way):
        kwargs = way()
        if "decoder_input_ids" in takes:
            kwargs["decoder_input_ids"] = torch.randint(5, 100, (BATCH, 7))
        return (), kwargs

    found = [partial(draw, way) for names, way in ways.items() if set(names.split()) <= set(takes)]
    if not found:
        raise ValueError(f"there are no inputs for {', '.join(list(takes)[:3])}")
    return found


def _transformer(kind):
    import transformers
    from transformers.models.auto import modeling_auto

    default = transformers.CONFIG_MAPPING[kind]()
    tasks = ("FOR_SEQ_TO_SEQ_CAUSAL_LM",) if getattr(default, "is_encoder_decoder", 0) else _TASKS
    tables = [getattr(modeling_auto, f"MODEL_{task}_MAPPING_NAMES") for task in tasks]
    name = next(t[kind] for t in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in t)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])

    def build(settings):
        config = type(default).from_dict(settings)
        model = _small_enough(lambda: model_class(config))
        return _first_that_runs(model, *_transformer_inputs(model))

    try:
        return build(_shrunk(default.to_dict(), True))
    except Exception:
        return build(_shallow(default.to_dict()))


def transformers_models():
    from transformers.models.auto import modeling_auto

    # The configurations of these name a checkpoint on the hub.
    kinds = [kind for kind in modeling_auto.MODEL_MAPPING_NAMES if "timm" not in kind]
    return {kind: partial(_transformer, kind) for kind in kinds}


# timm

_SIZE_WORDS = "zepto atto femto pico nano xxs tiny xs mini lite small _s _t _b0".split()  # noqa: SIM905


def _size_by_name(name):
    rank = next((i for i, word in enumerate(_SIZE_WORDS) if word in name), len(_SIZE_WORDS))
    is_large = bool(re.search("large|huge|giant", name))
    return is_large, rank, [int(number) for number in re.findall(r"\d+", name)], name


def _timm(name):
    import timm

    def build(**options):
        model = timm.create_model(name, num_classes=10, **options).eval()
        sizes = (64, 96, model.pretrained_cfg["input_size"][-1])
        return _first_that_runs(model, *(_images(3, n, n) for n in sizes))

    try:
        return _without_repeats(build(img_size=64))
    except Exception:
        return _without_repeats(build())


def timm_models():
    import timm

    families = [timm.list_models(module=module) for module in timm.list_modules()]
    names = [min(family, key=_size_by_name) for family in families if family]
    return {name: partial(_timm, name) for name in names}


# torchvision

_CLASSIFIERS = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
    mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d
    shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t"""


def torchvision_models():
    from torchvision import models, ops
    from torchvision.transforms import v2

    def model(name, draw=None, **options):
        made = models.get_model(name, **options).eval()
        return _without_repeats(_first_that_runs(made, draw or _images(3, 64, 64)))

    def block(make, draw):
        return _first_that_runs(make().eval(), draw)

    def with_boxes():
        corners = torch.rand(5, 2) * 4
        return (
            randn(BATCH, 8, 12, 12),
            torch.cat([corners[:, :1] * 0, corners, corners + 5], 1),
        ), {}

    def pyramid():
        return ({"fine": randn(BATCH, 4, 16, 16), "coarse": randn(BATCH, 8, 7, 7)},), {}

    def colours():
        return (torch.rand(BATCH, 3, 24, 24),), {}

    def two_frames():
        return (randn(1, 3, 128, 128), randn(1, 3, 128, 128)), {"num_flow_updates": 1}

    def with_offsets():
        return (randn(BATCH, 4, 8, 8), randn(BATCH, 18, 6, 6)), {}

    def image_list():
        return ([torch.rand(3, 64, 64)],), {}

    blocks = {
        "VisionTransformer": (
            partial(models.VisionTransformer, 32, 8, 2, 2, 32, 64),
            _images(3, 32, 32),
        ),
        "MaxVit": (partial(models.MaxVit, (32, 32), 16, 4, [16], [1], 8, 0.0), _images(3, 32, 32)),
        "FeaturePyramidNetwork": (partial(ops.FeaturePyramidNetwork, [4, 8], 8), pyramid),
        "RoIAlign": (partial(ops.RoIAlign, 3, 1.0, 2), with_boxes),
        "DeformConv2d": (partial(ops.DeformConv2d, 4, 4, 3), with_offsets),
        "FrozenBatchNorm2d": (partial(ops.FrozenBatchNorm2d, 4), _images(4, 8, 8)),
        "DropBlock2d": (partial(ops.DropBlock2d, 0.3, 3), _images(4, 8, 8)),
        "GaussianBlur": (partial(v2.GaussianBlur, 3, 1.0), colours),
        "Resize, CenterCrop, Normalize": (
            lambda: v2.Compose([v2.Resize(16), v2.CenterCrop(12), v2.Normalize([0.5], [0.2])]),
            colours,
        ),
    }
    untrained = {"weights_backbone": None, "num_classes": 5}
    return {
        **{name: partial(model, name, num_classes=10) for name in _CLASSIFIERS.split()},
        **{name: partial(block, *parts) for name, parts in blocks.items()},
        **{
            name: partial(model, name, **untrained)
            for name in ("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large")
        },
        **{
            name: partial(model, name, _images(3, 4, 32, 32))
            for name in ("r2plus1d_18", "swin3d_t")
        },
        "raft_small": partial(model, "raft_small", two_frames),
        "ssdlite": partial(model, "ssdlite320_mobilenet_v3_large", image_list, **untrained),
    }


# diffusers


def diffusers_models():
    import diffusers

    def build(name, config, inputs):
        def draw():
            return (), {
                key: randn(value) if isinstance(value, tuple) else value()
                for key, value in inputs.items()
            }

        return _first_that_runs(getattr(diffusers, name)(**config).eval(), draw)

    def steps():
        return torch.randint(1, 1000, (BATCH,))

    def labels():
        return torch.randint(0, 10, (BATCH,))

    def mask():
        return _tokens()["attention_mask"]

    image = (BATCH, 4, 8, 8)
    video = (BATCH, 4, 2, 8, 8)
    tokens = (BATCH, 16, 4)
    text = {"timestep": steps, "encoder_hidden_states": (BATCH, LENGTH, WIDTH)}
    pooled = text | {"pooled_projections": (BATCH, WIDTH)}
    stages = {"block_out_channels": (32, 32), "layers_per_block": 1}
    heads = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
    joint = heads | {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    crossed = stages | {"cross_attention_dim": WIDTH}
    down = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
    coder = stages | {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    pixels = {"sample": (BATCH, 3, 16, 16)}
    positions = {"img_ids": (16, 3), "txt_ids": (LENGTH, 3)}
    cases = {
        "UNet2DModel": (
            stages
            | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
            | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
            pixels | {"timestep": steps},
        ),
        "UNet2DConditionModel": (
            crossed | down | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
            text | {"sample": image},
        ),
        "UNet3DConditionModel": (
            crossed
            | {"down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D")}
            | {"up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"), "attention_head_dim": 8},
            text | {"sample": video},
        ),
        "UNet1DModel": (
            {"block_out_channels": (32, 32, 64), "extra_in_channels": 64},
            {"sample": (BATCH, 2, 64), "timestep": steps},
        ),
        "ControlNetModel": (
            crossed | down | {"conditioning_embedding_out_channels": (8, 8)},
            text | {"sample": image, "controlnet_cond": (BATCH, 3, 16, 16)},
        ),
        "AutoencoderKL": (coder, pixels),
        "VQModel": (coder, pixels),
        "AutoencoderTiny": (
            {f"{part}_block_out_channels": (8, 8) for part in ("encoder", "decoder")}
            | {f"num_{part}_blocks": (1, 1) for part in ("encoder", "decoder")},
            pixels,
        ),
        "AutoencoderKLWan": (
            {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
            {"sample": (BATCH, 3, 1, 16, 16)},
        ),
        "AutoencoderOobleck": (
            {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4}
            | {"downsampling_ratios": [2], "channel_multiples": [1]},
            {"sample": (BATCH, 2, 32)},
        ),
        "Transformer2DModel": (
            heads | {"norm_num_groups": 2, "cross_attention_dim": WIDTH},
            text | {"hidden_states": image},
        ),
        "DiTTransformer2DModel": (
            heads | {"sample_size": 8},
            {"hidden_states": image, "timestep": steps, "class_labels": labels},
        ),
        "PixArtTransformer2DModel": (
            heads | {"sample_size": 8, "cross_attention_dim": WIDTH, "caption_channels": WIDTH},
            text | {"hidden_states": image, "encoder_attention_mask": mask},
        ),
        "SD3Transformer2DModel": (
            joint | {"num_layers": 2, "caption_projection_dim": WIDTH},
            pooled | {"hidden_states": image},
        ),
        "FluxTransformer2DModel": (
            joint | {"num_single_layers": 1, "axes_dims_rope": (4, 4, 8)},
            pooled | positions | {"hidden_states": tokens, "timestep": partial(torch.rand, BATCH)},
        ),
        "SanaTransformer2DModel": (
            heads
            | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
            | {"cross_attention_dim": WIDTH, "caption_channels": WIDTH},
            text | {"hidden_states": image},
        ),
        "WanTransformer3DModel": (
            heads | {"text_dim": WIDTH, "ffn_dim": 64, "rope_max_seq_len": 32},
            text | {"hidden_states": video},
        ),
        "CogVideoXTransformer3DModel": (
            heads
            | {"text_embed_dim": WIDTH, "time_embed_dim": 8, "max_text_seq_length": LENGTH}
            | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
            text | {"hidden_states": (BATCH, 2, 4, 8, 8)},
        ),
        "LTXVideoTransformer3DModel": (
            heads | {"cross_attention_dim": WIDTH, "caption_channels": WIDTH},
            text
            | {"hidden_states": tokens, "encoder_attention_mask": mask}
            | {"num_frames": lambda: 1, "height": lambda: 4, "width": lambda: 4},
        ),
        "MochiTransformer3DModel": (
            heads | {"num_layers": 2, "text_embed_dim": WIDTH, "pooled_projection_dim": 16},
            text | {"hidden_states": video, "encoder_attention_mask": lambda: mask().bool()},
        ),
    }
    return {name: partial(build, name, *parts) for name, parts in cases.items()}


LIBRARIES = {
    "transformers": transformers_models,
    "timm": timm_models,
    "torchvision": torchvision_models,
    "diffusers": diffusers_models,
}
