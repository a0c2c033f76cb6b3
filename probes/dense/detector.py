"""torchvision's Faster R-CNN (Ren et al. 2015), with a feature pyramid (Lin et al. 2017) on the encoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from slidewise.probes.dense.pyramid import STRIDES, Pyramid, mixed_precision

WIDTH = 128
POOLED_PX = 7
HEAD_WIDTH = 512
REGIONS = 64  # sampled from each training crop
MIN_SCORE = 0.05
SAME_OBJECT_IOU = 0.3
UNLIMITED = 2**31
PIXELS_A_PROPOSAL = 100  # in training
MIN_OBJECTNESS = 0.5  # lenient for rare objects, since training samples far fewer of the background's anchors


class FpnBackbone(nn.Module):
    """The encoder with a feature pyramid network on it, in the form that torchvision takes."""

    out_channels = WIDTH

    def __init__(self, pyramid: Pyramid) -> None:
        super().__init__()
        self.pyramid = pyramid
        self.fpn = FeaturePyramidNetwork(pyramid.widths, WIDTH)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        with mixed_precision(self, images):
            maps = self.fpn(dict(zip(map(str, STRIDES), self.pyramid(images), strict=True)))
        return {name: level.float() for name, level in maps.items()}  # anchors and boxes take the maps' type


class KeepSize(GeneralizedRCNNTransform):
    """torchvision resizes every image to 800 px, which would change its microns per pixel."""

    def resize(self, image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
        return image, target


class PeakProposalHead(RPNHead):
    """In prediction, only an anchor that beats all within one cell of it is proposed, and no count is limited.

    With the usual limit on their number, what is found in a place would depend on how full the rest of its window is.
    """

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        logits, shifts = super().forward(maps)
        if not self.training:
            logits = [self._peaks(level) for level in logits]
        return logits, shifts

    @staticmethod
    def _peaks(logits: Tensor) -> Tensor:
        """(B, anchors, H, W). Of equals only the first counts, so no two neighbouring cells do."""
        best, anchors = logits.max(1, keepdim=True)
        _, winners = nn.functional.max_pool2d(best, 3, 1, 1, return_indices=True)
        cells = torch.arange(best[0].numel(), device=best.device).view_as(best[0])
        return torch.full_like(logits, -torch.inf).scatter_(1, anchors, best.masked_fill(winners != cells, -torch.inf))


class Detector(FasterRCNN):
    """Faster R-CNN on an encoder. It takes normalised images; `anchor_px` is the side of the smallest anchors."""

    def __init__(self, encoder: nn.Module, name: str, classes: int, anchor_px: float) -> None:
        sizes = tuple((anchor_px * 2**level, anchor_px * 2 ** (level + 0.5)) for level in range(len(STRIDES)))
        anchors = AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(STRIDES))
        super().__init__(
            FpnBackbone(Pyramid(encoder, name, finest=STRIDES[0])),
            rpn_anchor_generator=anchors,
            rpn_head=PeakProposalHead(WIDTH, anchors.num_anchors_per_location()[0]),
            box_roi_pool=MultiScaleRoIAlign(list(map(str, STRIDES)), POOLED_PX, sampling_ratio=1),
            box_head=TwoMLPHead(WIDTH * POOLED_PX**2, HEAD_WIDTH),
            box_predictor=FastRCNNPredictor(HEAD_WIDTH, classes + 1),
            box_batch_size_per_image=REGIONS,
            box_score_thresh=MIN_SCORE,
            box_nms_thresh=SAME_OBJECT_IOU,
            box_detections_per_img=UNLIMITED,
        )
        self.transform = KeepSize(1, 1, [0.0] * 3, [1.0] * 3)

    def forward(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        most = max(images[0, 0].numel() // PIXELS_A_PROPOSAL, 2 * REGIONS)
        self.rpn._pre_nms_top_n = {"training": 3 * most, "testing": UNLIMITED}
        self.rpn._post_nms_top_n = {"training": most, "testing": UNLIMITED}
        self.rpn.score_thresh = 0.0 if self.training else MIN_OBJECTNESS
        return super().forward(list(images), targets)
