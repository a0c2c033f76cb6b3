"""Fold each batch norm into the convolution before it, in float32, where the order of the layers is known."""

from itertools import pairwise

from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models import resnet

IN_ORDER = (nn.Sequential, ResNet, BasicBlock, Bottleneck, resnet.ResNet, resnet.BasicBlock, resnet.Bottleneck)


def fold_batch_norms(net: nn.Module) -> nn.Module:
    """Changes `net` in place, leaving an identity where each folded norm was."""
    for module in list(net.modules()):
        if type(module) in IN_ORDER:
            for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
                if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, nn.Identity())
    return net
