"""The encoders known by name. A new encoder is a row here; importing this needs neither torch nor timm."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

RGB = tuple[float, float, float]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Preset:
    """A network, the pixels it expects, and where its default weights are.

    Snapshots and fine-tuned models store these fields by name. Rename none, and give each new one a default.
    """

    name: str
    architecture: str  # timm's name for it
    repo: str  # on the Hugging Face hub
    width: int = 0  # of the embedding; 0 outside the table, where it is measured
    parameters: int = 0
    licence: str = ""
    gated: bool = False
    official: bool = True  # False where `repo` is somebody else's copy of the publisher's weights
    published_file: str = ""  # the publisher's file name, by which a local copy is recognised
    mpp: float | None = 0.5  # the scale to use it at; None for networks trained on photographs
    tile: int = 256  # the side of its tiles at `mpp`, before they are resized to `size`

    size: int = 224
    interpolation: str = "bicubic"
    mean: RGB = IMAGENET_MEAN
    std: RGB = IMAGENET_STD

    options: dict[str, Any] = field(default_factory=dict)  # for `timm.create_model`
    variant: Literal["", "conv-stem", "swiglu", "three-stages", "conch", "conch-1.5", "keep", "mettle"] = ""
    pooling: Literal["", "class+mean"] = ""  # empty for the architecture's own

    file: str = ""  # of the weights in `repo`, where it is not the usual one
    revision: str = ""  # the commit of `repo` to download, where one is known to be right
    verified: bool = False  # it has run with its real weights, and matched its own library
    library: Literal["timm", "transformers", "open_clip", "repository", "python"] = "timm"  # what builds it
    layout: Literal["", "transformers"] = ""  # whose names its published tensors have, if not timm's
    # How its own code resamples the published position embeddings for `size`. Empty: they must fit as they are.
    positions: Literal["", "bicubic", "antialiased", "bilinear", "conch-1.5"] = ""

    @property
    def network(self) -> str:
        """What is computed, whatever the weights: architecture, options, variant and pooling."""
        options = (f"{key}={value}" for key, value in sorted(self.options.items()))
        return " ".join(filter(None, (self.architecture.partition(".")[0], *options, self.variant, self.pooling)))


_VERIFIED_COMMITS = {
    "resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "swin_tiny_patch4_window7_224.ms_in1k": "4cc3a7275b50b53a7bec45f32c236ebe64227cff",
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}


def _timm(name: str, tagged: str, width: int, parameters: int, licence: str = "Apache-2.0", **options: Any) -> Preset:
    architecture = tagged.partition(".")[0]
    preset = Preset(name, architecture, f"timm/{tagged}", width, parameters, licence, mpp=None, options=options)
    return replace(preset, revision=_VERIFIED_COMMITS.get(tagged, ""), verified=tagged in _VERIFIED_COMMITS)


def _lunit(name: str, tagged: str, width: int, parameters: int, published_file: str) -> Preset:
    return Preset(
        name,
        tagged.partition(".")[0],
        f"1aurent/{tagged}",
        width,
        parameters,
        "Lunit non-commercial",
        official=False,
        published_file=published_file,
        mean=(0.70322989, 0.53606487, 0.66096631),
        std=(0.21716536, 0.26081574, 0.20723464),
    )


def _kaiko(name: str, architecture: str, width: int, parameters: int, **options: Any) -> Preset:
    return Preset(
        name,
        architecture,
        f"1aurent/{architecture.replace('dinov2', '224')}.kaiko_ai_towards_large_pathology_fms",
        width,
        parameters,
        "Kaiko non-commercial",
        official=False,
        interpolation="bilinear",
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        options=options,
    )


def _own_code(name: str, repo: str, width: int, parameters: int, licence: str, **facts: Any) -> Preset:
    """An encoder that its repository's code builds. Its number of parameters is the published, rounded one."""
    return Preset(name, f"code-{name}", repo, width, parameters, licence, tile=224, library="repository", **facts)


_VIRCHOW = Preset(
    "virchow",
    "vit_huge_patch14_224",
    "paige-ai/Virchow",
    2560,
    631_229_184,
    "Apache-2.0",
    gated=True,
    options={"init_values": 1e-5, "mlp_ratio": 5.3375},
    variant="swiglu",
    pooling="class+mean",
)
_H_OPTIMUS = Preset(
    "h-optimus-0",
    "vit_giant_patch14_reg4_dinov2",
    "bioptimus/H-optimus-0",
    1536,
    1_134_774_272,
    "Apache-2.0",
    gated=True,
    mean=(0.707223, 0.578729, 0.703617),
    std=(0.211883, 0.230117, 0.177517),
    options={"img_size": 224},
)
_VIRCHOW2 = replace(
    _VIRCHOW,
    name="virchow2",
    repo="paige-ai/Virchow2",
    parameters=631_239_424,
    licence="CC-BY-NC-ND-4.0",
    options={**_VIRCHOW.options, "reg_tokens": 4},
)
_H0_MINI = replace(
    _H_OPTIMUS,
    name="h0-mini",
    architecture="vit_base_patch14_reg4_dinov2",
    repo="bioptimus/H0-mini",
    parameters=85_739_520,
    licence="CC-BY-NC-ND-4.0",
    tile=224,
    options={"img_size": 224, "mlp_ratio": 5.33334},
    variant="swiglu",
    pooling="class+mean",
)
_PHIKON = Preset(
    "phikon",
    "vit_base_patch16_224",
    "owkin/phikon",
    768,
    85_798_656,
    "Owkin non-commercial",
    tile=224,
    interpolation="bilinear",
    layout="transformers",
)
_HIBOU = Preset(
    "hibou-b",
    "vit_base_patch14_reg4_dinov2",
    "histai/hibou-b",
    768,
    85_739_520,
    "Apache-2.0",
    gated=True,
    tile=224,
    mean=(0.7068, 0.5755, 0.722),
    std=(0.195, 0.2316, 0.1816),
    options={"img_size": 224, "mlp_ratio": 5.33334},
    variant="swiglu",
    layout="transformers",
)
_MIDNIGHT = Preset(
    "midnight",
    "vit_giant_patch14_dinov2",
    "kaiko-ai/midnight",
    3072,
    1_134_769_664,
    "MIT",
    tile=224,
    interpolation="bilinear",
    mean=(0.5, 0.5, 0.5),
    std=(0.5, 0.5, 0.5),
    options={"img_size": 224},
    pooling="class+mean",
    layout="transformers",
    positions="bicubic",
)
_CONCH = Preset(
    "conch",
    "vit_base_patch16_224",
    "MahmoodLab/CONCH",
    512,
    87_567_104,
    "CC-BY-NC-ND-4.0",
    gated=True,
    tile=512,
    size=448,
    mean=CLIP_MEAN,
    std=CLIP_STD,
    options={"img_size": 448},
    variant="conch",
    file="pytorch_model.bin",
    positions="bilinear",
)
_ROWS = (
    _timm("resnet18", "resnet18.a1_in1k", 512, 11_176_512),
    _timm("resnet50", "resnet50.a1_in1k", 2048, 23_508_032),
    _timm("swin-t", "swin_tiny_patch4_window7_224.ms_in1k", 768, 27_519_354, "MIT"),
    # These hold positions for 518 px, which `dynamic_img_size` resamples for 224 px.
    _timm("dinov2-s", "vit_small_patch14_dinov2.lvd142m", 384, 22_056_192, dynamic_img_size=True),
    _timm("dinov2-b", "vit_base_patch14_dinov2.lvd142m", 768, 86_579_712, dynamic_img_size=True),
    _timm("dinov2-l", "vit_large_patch14_dinov2.lvd142m", 1024, 304_367_616, dynamic_img_size=True),
    _timm("dinov2-g", "vit_giant_patch14_dinov2.lvd142m", 1536, 1_136_479_232, dynamic_img_size=True),
    replace(_timm("dinov3-b", "vit_base_patch16_dinov3.lvd1689m", 768, 85_641_216, "DINOv3"), size=256),
    replace(
        _timm("clam-resnet50", "resnet50.tv_in1k", 1024, 8_543_296, "BSD-3-Clause"),
        mpp=0.5,
        interpolation="bilinear",
        variant="three-stages",
    ),
    Preset(
        "ctranspath",
        "swin_tiny_patch4_window7_224",
        "1aurent/swin_tiny_patch4_window7_224.CTransPath",
        768,
        27_520_038,
        "GPL-3.0, non-commercial",
        official=False,
        mpp=1.0,
        interpolation="bilinear",
        variant="conv-stem",
    ),
    _lunit("lunit-bt", "resnet50.lunit_bt", 2048, 23_508_032, "bt_rn50_ep200.torch"),
    _lunit("lunit-mocov2", "resnet50.lunit_mocov2", 2048, 23_508_032, "mocov2_rn50_ep200.torch"),
    _lunit("lunit-swav", "resnet50.lunit_swav", 2048, 23_508_032, "swav_rn50_ep200.torch"),
    _lunit("lunit-s16", "vit_small_patch16_224.lunit_dino", 384, 21_665_664, "dino_vit_small_patch16_ep200.torch"),
    _lunit("lunit-s8", "vit_small_patch8_224.lunit_dino", 384, 21_670_272, "dino_vit_small_patch8_ep200.torch"),
    _kaiko("kaiko-s16", "vit_small_patch16_224", 384, 21_665_664),
    _kaiko("kaiko-s8", "vit_small_patch8_224", 384, 21_670_272),
    _kaiko("kaiko-b16", "vit_base_patch16_224", 768, 85_798_656),
    _kaiko("kaiko-b8", "vit_base_patch8_224", 768, 85_807_872),
    _kaiko("kaiko-l14", "vit_large_patch14_reg4_dinov2", 1024, 304_370_688, dynamic_img_size=True),
    Preset(
        "uni",
        "vit_large_patch16_224",
        "MahmoodLab/UNI",
        1024,
        303_350_784,
        "CC-BY-NC-ND-4.0",
        gated=True,
        interpolation="bilinear",
        options={"init_values": 1e-5},
    ),
    Preset(
        "uni2-h",
        "vit_giant_patch14_224",
        "MahmoodLab/UNI2-h",
        1536,
        681_394_176,
        "CC-BY-NC-ND-4.0",
        gated=True,
        interpolation="bilinear",
        options={
            "depth": 24,
            "embed_dim": 1536,
            "init_values": 1e-5,
            "mlp_ratio": 5.33334,
            "no_embed_class": True,
            "num_heads": 24,
            "reg_tokens": 8,
        },
        variant="swiglu",
    ),
    _VIRCHOW,
    _VIRCHOW2,
    replace(_VIRCHOW2, name="virchow2-cls", width=1280, pooling=""),
    Preset(
        "prov-gigapath",
        "vit_giant_patch14_dinov2",
        "prov-gigapath/prov-gigapath",
        1536,
        1_134_953_984,
        "Apache-2.0, research only",
        gated=True,
        options={"img_size": 224, "patch_size": 16},
    ),
    _H_OPTIMUS,
    replace(_H_OPTIMUS, name="h-optimus-1", repo="bioptimus/H-optimus-1", licence="CC-BY-NC-ND-4.0"),
    _H0_MINI,
    replace(_H0_MINI, name="h0-mini-cls", width=768, pooling=""),
    replace(
        _H_OPTIMUS,
        name="mettle",
        repo="slideflow-labs/Mettle",
        width=3072,
        parameters=1_136_353_296,
        licence="CC-BY-NC-ND-4.0",
        gated=False,
        tile=224,
        variant="mettle",
    ),
    _PHIKON,
    replace(
        _PHIKON,
        name="phikon-v2",
        architecture="vit_large_patch16_224",
        repo="owkin/phikon-v2",
        width=1024,
        parameters=303_350_784,
        options={"init_values": 1.0},
    ),
    _HIBOU,
    replace(
        _HIBOU,
        name="hibou-l",
        architecture="vit_large_patch14_reg4_dinov2",
        repo="histai/hibou-L",
        width=1024,
        parameters=303_657_216,
        options={"img_size": 224, "mlp_ratio": 5.34375},
    ),
    _MIDNIGHT,
    replace(_MIDNIGHT, name="midnight-cls", width=1536, pooling=""),
    Preset(
        "openmidnight",
        "vit_giant_patch14_reg4_dinov2",
        "SophontAI/OpenMidnight",
        1536,
        1_134_774_272,
        "Apache-2.0",
        gated=True,
        tile=224,
        interpolation="bilinear",
        options={"img_size": 224},
        file="teacher_checkpoint_load.pt",
        positions="antialiased",
    ),
    Preset(
        "gpfm",
        "vit_large_patch14_dinov2",
        "majiabo/GPFM",
        1024,
        303_227_904,
        "MIT or CC-BY-NC-ND-4.0",
        tile=224,
        options={"img_size": 224},
        file="GPFM.pth",
    ),
    Preset(
        "mstar",
        "vit_large_patch16_224",
        "Wangyh/mSTAR",
        1024,
        303_350_784,
        "CC-BY-NC-ND-4.0",
        gated=True,
        tile=224,
        options={"init_values": 1e-5},
    ),
    _CONCH,
    replace(
        _CONCH,
        name="conch-v1.5",
        architecture="vit_large_patch16_224",
        repo="MahmoodLab/conchv1_5",
        width=768,
        parameters=306_711_296,
        interpolation="bilinear",
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
        options={"img_size": 448, "init_values": 1.0},
        variant="conch-1.5",
        file="pytorch_model_vision.bin",
        positions="conch-1.5",
    ),
    Preset(
        "plip",
        "vit_base_patch32_clip_224",
        "vinid/plip",
        512,
        87_849_216,
        "Non-commercial",
        mpp=None,
        mean=CLIP_MEAN,
        std=CLIP_STD,
        options={"act_layer": "quick_gelu", "norm_eps": 1e-5, "projection": 512},
        layout="transformers",
    ),
    Preset(
        "keep",
        "vit_large_patch16_224",
        "Astaxanthin/KEEP",
        768,
        304_728_576,
        "MIT",
        options={"init_values": 1e-5},
        variant="keep",
    ),
    _own_code(
        "phaet",
        "wearewaiv/phaet",
        1024,
        303_400_000,
        "Waiv non-commercial",
        gated=True,
        interpolation="bilinear",
        revision="e0ce6e0ee248470bd8604823e412ca64048a2495",
    ),
    _own_code(
        "mascaret",
        "wearewaiv/mascaret",
        1536,
        1_140_000_000,
        "Waiv non-commercial",
        gated=True,
        interpolation="bilinear",
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        revision="e95e7ea15e039e78d74def101415e19d9a67ba80",
    ),
    _own_code(
        "genbio-pathfm",
        "genbio-ai/genbio-pathfm",
        4608,
        1_100_000_000,
        "GenBio AI Community",
        mean=(0.697, 0.575, 0.728),
        std=(0.188, 0.240, 0.187),
    ),
)

PRESETS: dict[str, Preset] = {row.name: row for row in _ROWS}
