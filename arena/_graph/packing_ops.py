"""The operators whose CPU kernels pack a constant operand when a session is made."""

from typing import NamedTuple


class Kernel(NamedTuple):
    """The operands that a kernel packs, and a letter for the type of each of its operands.

    `T` is its float type, `A` that of quantised activations, `W` the weight's, and `i` int32.
    """

    packed: tuple[int, ...]
    types: str


KERNELS = {
    "MatMul": Kernel((1,), "TT"),
    "FusedMatMul": Kernel((1,), "TT"),
    "Gemm": Kernel((1,), "TTT"),
    "FusedGemm": Kernel((1,), "TTT"),
    "ConvTranspose": Kernel((1,), "TTT"),
    "Attention": Kernel((1,), "TTTiTTi"),
    "GRU": Kernel((1, 2), "TTTTiT"),
    "LSTM": Kernel((1, 2), "TTTTiTTT"),
    "MatMulNBits": Kernel((1,), "TWTWiT"),
    "MatMulInteger": Kernel((1,), "AWAW"),
    "MatMulIntegerToFloat": Kernel((1,), "AWTTAWT"),
    "DynamicQuantizeMatMul": Kernel((1,), "TWTWT"),
    "DynamicQuantizeLSTM": Kernel((1, 2), "TWWTiTTTTWTW"),
    "QAttention": Kernel((1,), "AWTTTiAWT"),
    "QGemm": Kernel((3,), "ATAWTWiTA"),
    "QLinearConv": Kernel((3,), "ATAWTWTAi"),
    "QLinearMatMul": Kernel((3,), "ATAWTWTA"),
}
