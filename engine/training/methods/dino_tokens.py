"""A branch that projects a vision transformer's patch tokens too, and that can hide some of them from it."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import PatchEmbed
from timm.models import VisionTransformer, checkpoint_seq
from torch import Tensor, nn

from slidewise.engine.encoders.networks import Wrapper
from slidewise.engine.training.branches import Branch, spread
from slidewise.engine.training.methods.dino_masks import TokenMasks


def transformer_of(encoder: nn.Module) -> Any:
    """The network inside an encoder, without any pooling of ours."""
    return encoder.backbone if isinstance(encoder, Wrapper) else encoder


def can_mask(encoder: nn.Module) -> bool:
    """Whether `encode_tokens` computes this encoder: timm's ViT, whose tokens each start from one patch alone."""
    network = transformer_of(encoder)
    is_plain = getattr(type(network), "forward_features", None) is VisionTransformer.forward_features
    return is_plain and type(network.patch_embed) is PatchEmbed and isinstance(network.patch_drop, nn.Identity)


def encode_tokens(
    vit: Any, images: Tensor, hidden: Tensor | None = None, mask_token: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(n, 3, S, S) -> the (n, D) class token, or whatever else the ViT pools, and its (n, N, D) patch tokens.

    Where (n, N) `hidden`, the (D,) `mask_token` takes the place of a patch, and gets that patch's position.
    """
    patches = vit.patch_embed(images)
    if hidden is not None and mask_token is not None:
        patches = torch.where(hidden.view(*patches.shape[:-1], 1), mask_token.to(patches.dtype), patches)
    tokens = vit.norm_pre(vit._pos_embed(patches))
    tokens = vit.norm(checkpoint_seq(vit.blocks, tokens) if vit.grad_checkpointing else vit.blocks(tokens))
    return vit.forward_head(tokens, pre_logits=True), vit.fc_norm(tokens[:, vit.num_prefix_tokens :])


class TokenBranch(Branch):
    """One projector serves both the class tokens and the patch tokens."""

    def __init__(self, backbone: nn.Module, projector: nn.Module) -> None:
        super().__init__(backbone, projector)
        self._encode = encode_tokens

    def compile_backbone(self) -> None:
        self._encode = torch.compile(encode_tokens, dynamic=False)

    def of_tokens(
        self, views: Sequence[Tensor], masks: TokenMasks, mask_token: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Encode two global views and any local ones. The masks' tokens are hidden only if there is a `mask_token`.

        Returns:
            The global views' (2b, D) class tokens; the projections of every view's class tokens, view after view; and
            the projections of the M patch tokens that the masks name.
        """
        vit = transformer_of(self.backbone)
        with self._precision(views[0]):
            features, patches = self._encode(vit, torch.cat(list(views[:2])), masks.hidden, mask_token)
            of_local_views = [self._encode(vit, torch.cat(list(views[2:])))[0]] if views[2:] else []
            chosen = patches.flatten(0, 1).index_select(0, masks.indices)
            projections = self.projector(torch.cat([features, *of_local_views, chosen])).float()
        batch = len(views[0])
        self.spread = torch.minimum(spread(features[:batch]), spread(projections[:batch]))
        of_classes, of_patches = projections.split([len(views) * batch, len(chosen)])
        return features.float(), of_classes, of_patches
