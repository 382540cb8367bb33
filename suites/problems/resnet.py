from torch import Tensor, nn
from torch.nn import functional

from psgd_bench.suites.problems.classification import Classification
from psgd_bench.suites.problems.common import Size


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    """Its shortcut has no parameters: it subsamples, and pads the channels with zeros."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.first = _convolution(inputs, outputs, 2 if self.added else 1)
        self.second = _convolution(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = functional.pad(x[..., ::2, ::2], [0, 0, 0, 0, 0, self.added]) if self.added else x
        return (self.second(self.first(x).relu()) + shortcut).relu()


def resnet(depth: int, width: int, channels: int, classes: int) -> nn.Module:
    widths = [width << stage for stage in range(3) for _ in range(depth // 6)]
    blocks = [_Residual(inputs, outputs) for inputs, outputs in zip([width, *widths], widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)]
    return nn.Sequential(_convolution(channels, width), nn.ReLU(), *blocks, *head)


class CifarResNet(Classification):
    """The ResNet of depth 6n + 2 (He et al., 2015) on cifar10, cifar100, digits, or a folder or tar of images.

    `augment` crops and flips at random; digits are not flipped.
    """

    def __init__(
        self, dataset: str = "cifar10", depth: Size = 20, width: Size = 16, batch_size: Size = 64, augment: bool = True
    ) -> None:
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"depth must be 6n + 2, such as 8, 14 or 20, got {depth}")
        super().__init__(dataset, batch_size, augment)
        self.depth, self.width, self.channels = depth, width, self.image_shape()[0]

    def model(self) -> nn.Module:
        return resnet(self.depth, self.width, self.channels, self.data.classes)
