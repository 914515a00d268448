"""Nodes of the operators on images and signals."""

import math

from tests.differential.recipes import recipe


def _image(g, rank, channels=None):
    lengths = [g.length() if g.chance(0.3) else g.randint(4, 9) for _ in range(rank)]
    return [g.choice([0, *[1, 2] * 9]), channels or g.randint(1, 3), *lengths]


def _window(g, kernel):
    rank = len(kernel)
    padding = g.choice([None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    pads = [g.randrange(size + g.chance(0.1)) for size in kernel * 2]
    return {
        "auto_pad": padding,
        "pads": g.maybe(pads, 0.7 if padding in (None, "NOTSET") else 0.1),
        "strides": g.maybe(g.numbers(rank, 1, 4), 0.7),
        "dilations": g.maybe(g.numbers(rank, 1, 3), 0.4),
    }


@recipe("Conv ConvInteger ConvTranspose QLinearConv")
@recipe("FusedConv", "com.microsoft")
def _conv(g):
    kernel, group = g.numbers(g.choice([1, 1, 2, 2, 3]), 1, 3), g.choice([1, 1, 2])
    taken, made = g.numbers(2, 1, 2)
    options = _window(g, kernel) | {"group": group, "kernel_shape": g.maybe(kernel)}
    shape, dtype = _image(g, len(kernel), group * taken), "f4"
    weight = [group * made, taken, *kernel]
    if g.op == "ConvTranspose":
        weight[:2] = group * taken, made
        options["output_padding"] = g.maybe(g.numbers(len(kernel), 0, 1), 0.3)
        options["output_shape"] = g.maybe([n + g.randint(0, 3) for n in shape[2:]], 0.2)
    elif g.op == "FusedConv":
        return g.node(g.data(shape), g.data(weight), activation="Relu", **options)
    elif g.op != "Conv":
        dtype = "u1"
    x, w = g.data(shape, dtype), g.data(weight, dtype)
    if g.op == "QLinearConv":
        first, second, third = ([g.data([]), g.data([], dtype)] for _ in range(3))
        return g.node(x, *first, w, *second, *third, **options)
    return g.node(x, w, B=g.maybe(g.data([group * made])), **options)


@recipe("AveragePool LpPool MaxPool")
def _pool(g):
    kernel = g.numbers(g.choice([1, 1, 2, 2, 3]), 1, 4)
    x, options = g.data(_image(g, len(kernel))), _window(g, kernel)
    return g.node(x, kernel_shape=kernel, ceil_mode=g.flag(), outputs=g.randint(1, 2), **options)


@recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool LRN")
def _whole_image(g):
    return g.node(g.data(_image(g, g.choice([1, 2, 2, 2, 3]))), size=3)


@recipe("MaxUnpool")
def _unpool(g):
    kernel = g.numbers(g.randint(1, 2), 1, 3)
    shape = _image(g, len(kernel))
    larger = g.maybe(g.argument([*shape[:2], *(4 * length + 3 for length in shape[2:])]), 0.3)
    operands = g.data(shape), g.data(shape, "i8", 0, 0), larger
    return g.node(*operands, kernel_shape=kernel, **_window(g, kernel))


@recipe("Resize Upsample")
def _resize(g):
    shape = g.shape(1) if g.chance(0.5) else _image(g, 2)
    axes = g.maybe(g.axes(len(shape), 1), 0.4) if g.opset >= 18 else None
    count, options = len(axes or shape), {}
    factors = [1, 1, 1, 2, 3, 1.5, 1.4, 2.3] + [0.5, 0.7, 1 / 3, 0.6] * (g.op == "Resize")
    options["scales"] = g.argument(g.choices(factors, k=count), "f4")
    if g.opset >= 11:
        crops = g.chance(0.15)
        options["coordinate_transformation_mode"] = "tf_crop_and_resize" if crops else None
        if crops or g.opset < 13:
            options["roi"] = g.argument([0.25] * count + [0.75] * count if crops else [], "f4")
        if g.chance(0.5):
            options["sizes"] = g.argument(g.numbers(count, 1, 9))
            options["scales"] = g.maybe(g.argument([], "f4"), 1 if g.opset < 13 else 0.2)
            options["keep_aspect_ratio_policy"] = g.choice([None, "not_larger", "not_smaller"])
    return g.node(g.data(shape), axes=axes, **options)


@recipe("DepthToSpace SpaceToDepth")
def _blocks(g):
    (batch, channels, height, width), block = g.shape(4, 4), g.randint(1, 3)
    deep = [batch, channels * block**2, height, width]
    wide = [batch, channels, height * block, width * block]
    return g.node(g.data(deep if g.op == "DepthToSpace" else wide), blocksize=block)


@recipe("GridSample")
def _grid_sample(g):
    rank = g.choice([2, 2, 3])
    shape = _image(g, rank)
    return g.node(g.data(shape), g.data([shape[0], *g.shape(rank, rank), rank]))


@recipe("AffineGrid")
def _affine_grid(g):
    rank = g.randint(2, 3)
    shape = _image(g, rank)
    return g.node(g.data([shape[0], rank, rank + 1]), g.argument(shape))


@recipe("MaxRoiPool RoiAlign")
def _regions(g):
    x, count, (height, width) = g.data(_image(g, 2)), g.length(), g.numbers(2, 1, 3)
    if g.op == "MaxRoiPool":
        return g.node(x, g.data([count, 5], "f4", 0, 0), pooled_shape=[height, width])
    regions = g.data([count, 4]), g.data([count], "i8", 0, 0)
    return g.node(x, *regions, output_height=g.maybe(height), output_width=g.maybe(width))


@recipe("CenterCropPad")
def _center_crop_pad(g):
    shape = g.shape(1)
    axes = g.maybe(g.axes(len(shape), 1))
    return g.node(g.data(shape), g.argument([g.length() for _ in axes or shape]), axes=axes)


@recipe("Col2Im")
def _col2im(g):
    image, block = g.numbers(2, 2, 5), g.numbers(2, 1, 2)
    places = math.prod(length - size + 1 for length, size in zip(image, block, strict=True))
    x = g.data([g.length(), g.length() * math.prod(block), places])
    return g.node(x, g.argument(image), g.argument(block))


@recipe("BlackmanWindow HammingWindow HannWindow")
def _taper(g):
    return g.node(g.argument(g.length()), periodic=g.flag())


@recipe("MelWeightMatrix")
def _mel_weight_matrix(g):
    sizes = map(g.argument, [g.length(), g.randint(8, 17), 8000])
    return g.node(*sizes, g.argument(0, "f4"), g.argument(2000, "f4"))


@recipe("DFT")
def _dft(g):
    shape = [*g.shape(2, 3), g.randint(1, 2)]
    axis, length = g.maybe(g.argument(g.axis(len(shape)))), g.maybe(g.argument(g.length()))
    return g.node(g.data(shape), length, axis=axis, inverse=g.flag(), onesided=g.maybe(1))


@recipe("STFT")
def _stft(g):
    signal, frame = g.data([g.length(), g.randint(4, 12), g.choice([1, 1, 2])]), g.randint(1, 6)
    window = g.maybe(g.data([frame]))
    length = g.maybe(g.argument(frame), 0.5 if window else 1)
    return g.node(signal, g.argument(g.randint(1, 4)), window, length, onesided=g.flag())
