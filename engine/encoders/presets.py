"""The encoders known by name. A new encoder is a row here; importing this needs neither torch nor timm."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

RGB = tuple[float, float, float]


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
    mean: RGB = (0.485, 0.456, 0.406)
    std: RGB = (0.229, 0.224, 0.225)

    options: dict[str, Any] = field(default_factory=dict)  # for `timm.create_model`
    variant: Literal["", "conv-stem", "swiglu"] = ""
    pooling: Literal["", "class+mean"] = ""  # empty for the architecture's own

    @property
    def network(self) -> str:
        """What is computed, whatever the weights: architecture, options, variant and pooling."""
        options = (f"{key}={value}" for key, value in sorted(self.options.items()))
        return " ".join(filter(None, (self.architecture.partition(".")[0], *options, self.variant, self.pooling)))


def _timm(name: str, tagged: str, width: int, parameters: int, licence: str = "Apache-2.0", **options: Any) -> Preset:
    architecture = tagged.partition(".")[0]
    return Preset(name, architecture, f"timm/{tagged}", width, parameters, licence, mpp=None, options=options)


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
_ROWS = (
    _timm("resnet18", "resnet18.a1_in1k", 512, 11_176_512),
    _timm("resnet50", "resnet50.a1_in1k", 2048, 23_508_032),
    _timm("swin-t", "swin_tiny_patch4_window7_224.ms_in1k", 768, 27_519_354, "MIT"),
    # These hold positions for 518 px, which `dynamic_img_size` resamples for 224 px.
    _timm("dinov2-s", "vit_small_patch14_dinov2.lvd142m", 384, 22_056_192, dynamic_img_size=True),
    _timm("dinov2-b", "vit_base_patch14_dinov2.lvd142m", 768, 86_579_712, dynamic_img_size=True),
    _timm("dinov2-l", "vit_large_patch14_dinov2.lvd142m", 1024, 304_367_616, dynamic_img_size=True),
    _timm("dinov2-g", "vit_giant_patch14_dinov2.lvd142m", 1536, 1_136_479_232, dynamic_img_size=True),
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
    replace(
        _VIRCHOW,
        name="virchow2",
        repo="paige-ai/Virchow2",
        parameters=631_239_424,
        licence="CC-BY-NC-ND-4.0",
        options={**_VIRCHOW.options, "reg_tokens": 4},
    ),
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
)

PRESETS: dict[str, Preset] = {row.name: row for row in _ROWS}
