"""DINOv2 (Oquab et al. 2024): DINO on the class token, iBOT on hidden patch tokens, and KoLeo to spread features."""

import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.training import losses, ranks
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.methods.dino import STUDENT_TEMPERATURE, TEACHER_TEMPERATURE, Dino, count_outputs
from slidewise.engine.training.methods.dino_masks import TokenMasks, draw_masks
from slidewise.engine.training.methods.dino_tokens import TokenBranch, can_mask, transformer_of

FINAL_TEACHER_TEMPERATURE = 0.07
TEMPERATURE_EPOCHS = 30
KOLEO_WEIGHT = 0.1


class DinoV2(Dino):
    defaults = PUBLISHED["dinov2"]
    momentum = (0.992, 1.0)
    online: TokenBranch
    target: TokenBranch
    patch_centre: Tensor

    def __init__(self, backbone: nn.Module, width: int, schedule: Schedule) -> None:
        super().__init__(backbone, width, schedule)
        self.target = TokenBranch(self.target.backbone, self.target.projector)

    @staticmethod
    def check_encoder(encoder: Encoder) -> None:
        if not can_mask(encoder.module):
            raise SlidewiseError(
                f"dinov2 hides patches from a plain vision transformer of timm's, such as dinov2-s or uni, and "
                f"{encoder.spec} is not one. The method dino takes any network."
            )

    @staticmethod
    def chance(schedule: Schedule) -> None:
        """KoLeo has no level of chance, and so neither has the sum."""

    def build(self, backbone: nn.Module, width: int) -> None:
        vit = transformer_of(backbone)
        vit.head.requires_grad_(False)  # a projection such as CLIP's comes after the tokens that the losses see
        self.online = TokenBranch(backbone, self.make_head(vit.embed_dim))
        # Under frozen blocks it stays as it is too: its gradient would have to pass back through all of them.
        self.mask_token = nn.Parameter(torch.zeros(vit.embed_dim), vit.patch_embed.proj.weight.requires_grad)
        self.register_buffer("centre", torch.zeros(count_outputs(self.schedule)))
        self.register_buffer("patch_centre", torch.zeros(count_outputs(self.schedule)))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        masks = self.masks(batch.views[0], step)
        temperature = self.teacher_temperature(step)
        with torch.no_grad():
            _, class_targets, patch_targets = self.target.of_tokens(batch.views[:2], masks)
            class_targets = self.targets(class_targets, self.centre, temperature)
            patch_targets = self.targets(patch_targets, self.patch_centre, temperature, masks.weights > 0)

        features, classes, patches = self.online.of_tokens(batch.views, masks, self.mask_token)
        dino = losses.cross_view(class_targets.chunk(2), (classes / STUDENT_TEMPERATURE).chunk(len(batch.views)))
        ibot = losses.ibot_loss(patch_targets, patches / STUDENT_TEMPERATURE, masks.weights)
        first, second = features.chunk(2)  # apart, or a view's nearest neighbour would be its own tile's other view
        koleo = losses.koleo_loss(first) + losses.koleo_loss(second)
        self.metrics = {"dino": dino.detach(), "ibot": ibot.detach(), "koleo": koleo.detach()}
        return dino + ibot + KOLEO_WEIGHT * koleo

    def masks(self, view: Tensor, step: int) -> TokenMasks:
        """For this process's tiles, of which `view` is the first global view."""
        grid = transformer_of(self.online.backbone).patch_embed.dynamic_feat_size(view.shape[2:])
        slots = range(ranks.rank() * len(view), (ranks.rank() + 1) * len(view))
        return draw_masks(grid, self.schedule.training.seed, step, slots, view.device)

    def teacher_temperature(self, step: int) -> float:
        """The published one rises in a line, and then stays. When adapting, the targets are kept sharp."""
        if self.schedule.adapting:
            return TEACHER_TEMPERATURE
        progress = min(1.0, step / self.schedule.step_at(TEMPERATURE_EPOCHS))
        return TEACHER_TEMPERATURE + progress * (FINAL_TEACHER_TEMPERATURE - TEACHER_TEMPERATURE)
