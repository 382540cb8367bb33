from torch import Tensor, nn

from psgd_bench.suites.problems.classification import Classification
from psgd_bench.suites.problems.common import Dropout, Size
from psgd_bench.suites.problems.transformer import Transformer, check_heads


class _Classifier(nn.Module):
    def __init__(self, patch: int, embedding: nn.Module, body: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.patch, self.embedding, self.body, self.head = patch, embedding, body, head

    def forward(self, x: Tensor) -> Tensor:
        patches = x.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch)).permute(0, 2, 4, 1, 3, 5)
        return self.head(self.body(self.embedding(patches.flatten(3).flatten(1, 2))).mean(1))


class ViT(Classification):
    """A vision transformer with mean pooling on cifar10, cifar100, digits, or a folder or tar of images."""

    def __init__(
        self,
        dataset: str = "cifar10",
        layers: Size = 4,
        width: Size = 64,
        heads: Size = 4,
        patch: Size = 4,
        batch_size: Size = 64,
        dropout: Dropout = 0.0,
        augment: bool = True,
    ) -> None:
        check_heads(width, heads)
        super().__init__(dataset, batch_size, augment)
        channels, rows, columns = self.image_shape()
        if rows % patch or columns % patch:
            raise ValueError(f"patch {patch} must divide the images' size, {rows}×{columns}")
        self.patch, self.width, self.inputs = patch, width, channels * patch * patch
        self._architecture = (rows * columns // patch**2, layers, width, heads, dropout)
        self.stackable = dropout == 0

    def model(self) -> nn.Module:
        body = Transformer(*self._architecture, causal=False)
        return _Classifier(
            self.patch, nn.Linear(self.inputs, self.width), body, nn.Linear(self.width, self.data.classes)
        )
