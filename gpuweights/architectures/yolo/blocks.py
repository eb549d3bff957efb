"""The weight shapes of Ultralytics' blocks. Each method has the name of the upstream class."""

from ...core.tensor_info import Shape


class BlockShapes:
    """Collects weight shapes.

    Each method declares the weights of the module `name`, which maps `in_channels` to
    `out_channels` and contains `repeats` inner blocks.
    """

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}

    def conv(self, name: str, in_channels: int, out_channels: int, kernel_size: int = 1) -> None:
        """`Conv`: a convolution without a bias, followed by batch normalization."""
        self.shapes[f"{name}.conv.weight"] = (out_channels, in_channels, kernel_size, kernel_size)
        for parameter in ("weight", "bias", "running_mean", "running_var"):
            self.shapes[f"{name}.bn.{parameter}"] = (out_channels,)

    def bottleneck(
        self, name: str, channels: int, hidden_channels: int, first_kernel_size: int = 3
    ) -> None:
        self.conv(f"{name}.cv1", channels, hidden_channels, first_kernel_size)
        self.conv(f"{name}.cv2", hidden_channels, channels, 3)

    def sppf(self, name: str, in_channels: int, out_channels: int, repeats: int) -> None:
        """`SPPF` concatenates its hidden tensor with three poolings of it. It has no repeats."""
        hidden_channels = in_channels // 2
        self.conv(f"{name}.cv1", in_channels, hidden_channels)
        self.conv(f"{name}.cv2", 4 * hidden_channels, out_channels)

    def c3(
        self, name: str, in_channels: int, out_channels: int, repeats: int, kernel_size: int = 1
    ) -> None:
        """`C3`, or `C3k` if `kernel_size` is 3."""
        hidden_channels = out_channels // 2
        self.conv(f"{name}.cv1", in_channels, hidden_channels)
        self.conv(f"{name}.cv2", in_channels, hidden_channels)
        self.conv(f"{name}.cv3", 2 * hidden_channels, out_channels)
        for index in range(repeats):
            self.bottleneck(f"{name}.m.{index}", hidden_channels, hidden_channels, kernel_size)

    def c2(self, name: str, in_channels: int, out_channels: int, repeats: int) -> None:
        hidden_channels = out_channels // 2
        self.conv(f"{name}.cv1", in_channels, 2 * hidden_channels)
        self.conv(f"{name}.cv2", 2 * hidden_channels, out_channels)
        for index in range(repeats):
            self.bottleneck(f"{name}.m.{index}", hidden_channels, hidden_channels)

    def c2f(self, name: str, in_channels: int, out_channels: int, repeats: int) -> None:
        hidden_channels = out_channels // 2
        self.conv(f"{name}.cv1", in_channels, 2 * hidden_channels)
        self.conv(f"{name}.cv2", (2 + repeats) * hidden_channels, out_channels)
        for index in range(repeats):
            self.bottleneck(f"{name}.m.{index}", hidden_channels, hidden_channels)

    def c3k2(
        self,
        name: str,
        in_channels: int,
        out_channels: int,
        repeats: int,
        *,
        use_c3k: bool,
        expansion: float = 0.5,
    ) -> None:
        """`C3k2`: a `C2f` whose inner blocks are `C3k`, or bottlenecks of half the width."""
        hidden_channels = int(out_channels * expansion)
        self.conv(f"{name}.cv1", in_channels, 2 * hidden_channels)
        self.conv(f"{name}.cv2", (2 + repeats) * hidden_channels, out_channels)
        for index in range(repeats):
            if use_c3k:
                self.c3(f"{name}.m.{index}", hidden_channels, hidden_channels, 2, kernel_size=3)
            else:
                self.bottleneck(f"{name}.m.{index}", hidden_channels, hidden_channels // 2)

    def c2psa(self, name: str, in_channels: int, out_channels: int, repeats: int) -> None:
        hidden_channels = in_channels // 2
        self.conv(f"{name}.cv1", in_channels, 2 * hidden_channels)
        self.conv(f"{name}.cv2", 2 * hidden_channels, out_channels)
        for index in range(repeats):
            self.psa_block(f"{name}.m.{index}", hidden_channels)

    def psa_block(self, name: str, channels: int) -> None:
        # Queries and keys are each half as wide as the values.
        self.conv(f"{name}.attn.qkv", channels, 2 * channels)
        self.conv(f"{name}.attn.proj", channels, channels)
        self.conv(f"{name}.attn.pe", 1, channels, 3)  # Depthwise.
        self.conv(f"{name}.ffn.0", channels, 2 * channels)
        self.conv(f"{name}.ffn.1", 2 * channels, channels)
