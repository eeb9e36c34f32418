"""Every layer and loss of `torch.nn`, with its main options."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.models.probe import LOOP, OP_LOOP, REFUSED, UNCOMPILED, Entry, constant, integers

LAYERS: list[Entry] = []
NOT_LAYERS = {
    *("Module", "Container", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList"),
    *("RNNBase", "RNNCellBase"),
}
"""Base classes and containers, which have no forward pass."""
OP_LOOPED = dict.fromkeys(("first", "second", "forward"), OP_LOOP)
LOOPED = {"first": LOOP, "second": LOOP, "forward": LOOP, "compiled": UNCOMPILED}


def add(name, inputs, *args, each=({},), note="", **fields):
    """One entry for each dict of keyword arguments in `each`."""
    for options in each if hasattr(nn, name) else ():
        shown = [f"{key}={_shown(value)}" for key, value in options.items()]
        shown += [note] * bool(note) + ["eval"] * (not fields.get("training", True))

        def make(options=options):
            return getattr(nn, name)(*args, **options)

        LAYERS.append(Entry(name, ", ".join(shown), make, tuple(inputs), **fields))


def _shown(value):
    return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."


def plain_and(**options):
    """The defaults, then one option at a time."""
    return [{}, *({key: value} for key, value in options.items())]


X, IMAGE = (3, 4), (2, 4, 4, 4)
SPACE = {1: (2, 2, 5), 2: (2, 2, 5, 4), 3: (2, 2, 4, 3, 4)}

# Activations

for _name in ("ReLU", "ReLU6", "ELU", "SELU", "CELU", "LeakyReLU", "SiLU", "Mish", "Hardtanh"):
    add(_name, [X], each=plain_and(inplace=True))
for _name in ("Hardsigmoid", "Hardswish"):
    add(_name, [X], each=plain_and(inplace=True), call=lambda layer, x: layer(3 * x))
for _name in ("Sigmoid", "Tanh", "LogSigmoid", "Softsign", "Tanhshrink", "Identity"):
    add(_name, [X])
for _name in ("Softmax", "Softmin", "LogSoftmax", "GLU"):
    add(_name, [(2, 4)], each=[{"dim": 0}, {"dim": -1}])
add("Softmax2d", [SPACE[2]])
add("Hardshrink", [X])
add("Softshrink", [X])
add("Softplus", [X], each=[{}, {"beta": 2, "threshold": 1}])
add("GELU", [X], each=plain_and(approximate="tanh"))
add("Threshold", [X], 0.1, 2.0, each=plain_and(inplace=True))
add("PReLU", [X], each=plain_and(num_parameters=4))
add("RReLU", [X], each=plain_and(inplace=True), random=True)
add("RReLU", [X], training=False)

# Linear maps, convolutions and shapes

add("Linear", [X], 4, 2, each=plain_and(bias=False))
add("Bilinear", [(2, 3, 4), (2, 3, 2)], 4, 2, 3, each=plain_and(bias=False))
add("Sequential", [X], nn.Tanh(), nn.Softplus())
add("Flatten", [IMAGE])
add("Unflatten", [X], 1, (2, 2))
add("ChannelShuffle", [IMAGE], 2)
add("PixelShuffle", [IMAGE], 2)
add("PixelUnshuffle", [IMAGE], 2)
add("Unfold", [SPACE[2]], 2, each=plain_and(stride=2, padding=1, dilation=2))
add("Fold", [(2, 8, 4)], (3, 3), 2)
for _n, _shape in SPACE.items():
    _modes = [{"padding": 1, "padding_mode": m} for m in ("reflect", "replicate", "circular")]
    _options = plain_and(stride=2, groups=2, bias=False)
    add(f"Conv{_n}d", [_shape], 2, 4, 2, each=[*_options, {"dilation": 2}, *_modes])
    add(f"Conv{_n}d", [_shape], 2, 4, 3, each=[{"padding": "same"}])
    add(f"Conv{_n}d", [_shape[1:]], 2, 4, 2, note="no batch axis")
    _options.append({"stride": 2, "padding": 1, "output_padding": 1})
    add(f"ConvTranspose{_n}d", [_shape], 2, 4, 2, each=_options)
    for _kind in ("Reflection", "Replication", "Circular", "Zero"):
        add(f"{_kind}Pad{_n}d", [_shape], 1)
    add(f"ConstantPad{_n}d", [_shape], 1, 0.5)
for _mode, _n in (("nearest", 1), ("nearest", 3), ("area", 2)):
    add("Upsample", [SPACE[_n]], None, 1.5, each=[{"mode": _mode}], note=f"{_n}d")
for _mode, _n in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)):
    _options = [{"mode": _mode}, {"mode": _mode, "align_corners": True}]
    add("Upsample", [SPACE[_n]], None, 1.5, each=_options)
add("Upsample", [SPACE[2]], None, 1.5, each=[{"mode": "nearest-exact"}], expected=OP_LOOPED)
add("UpsamplingNearest2d", [SPACE[2]], None, 2)
add("UpsamplingBilinear2d", [SPACE[2]], None, 2)

# Pooling


def _unpool(layer, x):
    pool = getattr(nn.functional, f"max_pool{x.ndim - 2}d")
    return layer(*pool(x, 2, return_indices=True), output_size=x.shape)


for _n, _shape in SPACE.items():
    _options = plain_and(stride=1, padding=1, ceil_mode=True)
    add(f"MaxPool{_n}d", [_shape], 2, each=[*_options, {"dilation": 2}, {"return_indices": True}])
    add(f"AvgPool{_n}d", [_shape], 2, each=[*_options, {"padding": 1, "count_include_pad": False}])
    add(f"AdaptiveAvgPool{_n}d", [_shape], each=[{"output_size": 1}, {"output_size": 3}])
    add(f"AdaptiveMaxPool{_n}d", [_shape], each=[{"output_size": 1}, {"output_size": 3}])
    add(f"AdaptiveMaxPool{_n}d", [_shape], 2, each=[{"return_indices": True}])
    add(f"LPPool{_n}d", [_shape], 2, 2)
    add(f"MaxUnpool{_n}d", [_shape], 2, call=_unpool, expected=OP_LOOPED)
add("FractionalMaxPool2d", [(2, 2, 6, 6)], 2, 3, random=True, expected=OP_LOOPED)
add("FractionalMaxPool3d", [(2, 2, 5, 5, 5)], 2, 2, random=True, expected=OP_LOOPED)

# Normalisation and dropout

for _n, _shape in SPACE.items():
    _options = plain_and(affine=False, momentum=None, track_running_stats=False)
    add(f"BatchNorm{_n}d", [_shape], 2, each=_options)
    add(f"BatchNorm{_n}d", [_shape], 2, training=False)
    _options = plain_and(affine=True, track_running_stats=True)
    add(f"InstanceNorm{_n}d", [_shape], 2, each=_options)
    add(f"InstanceNorm{_n}d", [_shape], 2, each=_options[2:], training=False)
    add(f"Dropout{_n}d", [(4, *_shape[1:])], each=plain_and(inplace=True), random=True)
add("BatchNorm1d", [X], 4, note="no length axis")
add("SyncBatchNorm", [X], 4, each=plain_and(momentum=None), note="one process")
add("LayerNorm", [X], 4, each=plain_and(elementwise_affine=False, bias=False))
add("LayerNorm", [(2, 3, 4)], each=[{"normalized_shape": (3, 4)}])
add("RMSNorm", [X], 4, each=plain_and(elementwise_affine=False, eps=0.1))
add("GroupNorm", [IMAGE], 2, 4, each=plain_and(affine=False))
add("LocalResponseNorm", [IMAGE], 3, 0.5)
add("CrossMapLRN2d", [IMAGE], each=[{"size": n, "alpha": 0.5} for n in (3, 4)], trusted=False)
for _name in ("Dropout", "AlphaDropout", "FeatureAlphaDropout"):
    add(_name, [IMAGE], each=plain_and(inplace=True), random=True)
    add(_name, [IMAGE], training=False)

# Embeddings

IDS = integers(4, 3, 3)
add("Embedding", [IDS], 4, 3, each=plain_and(padding_idx=0))
for _mode in ("sum", "mean", "max"):
    add("EmbeddingBag", [IDS], 4, 3, each=[{"mode": _mode}, {"mode": _mode, "padding_idx": 0}])
    _inputs = [integers(4, 6), constant([0, 2, 2])]
    add("EmbeddingBag", _inputs, 4, 3, each=[{"mode": _mode}], note="offsets")
_inputs = [integers(4, 6), constant([0, 2, 6]), (6,)]
_options = [{"mode": "sum", "include_last_offset": True}]
add("EmbeddingBag", _inputs, 4, 3, each=_options, note="per_sample_weights")

# Recurrent layers


def _packed(layer, x):
    out, state = layer(pack_padded_sequence(x, [2, 3], enforce_sorted=False))
    return pad_packed_sequence(out)[0], state


PACKED = LOOPED | {"forward": REFUSED}
SEQUENCE = (3, 2, 4)
for _name, _own in (("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {"proj_size": 2})):
    _options = plain_and(bias=False, batch_first=True, **_own)
    add(_name, [SEQUENCE], 4, 3, each=[*_options, {"num_layers": 2, "bidirectional": True}])
    add(_name, [SEQUENCE], 4, 3, each=[{"num_layers": 2, "dropout": 0.5}], random=True)
    add(_name, [X], 4, 3, note="no batch axis")
    add(
        _name,
        [SEQUENCE],
        4,
        3,
        2,
        each=[{"bidirectional": True}],
        note="packed",
        call=_packed,
        expected=PACKED,
    )
add("GRU", [SEQUENCE, (1, 2, 3)], 4, 3, note="initial state")
_inputs = [SEQUENCE, (1, 2, 3), (1, 2, 3)]
add("LSTM", _inputs, 4, 3, note="initial state", call=lambda layer, x, *state: layer(x, state))
add("RNNCell", [X, (3, 2)], 4, 2, each=plain_and(nonlinearity="relu"))
add("GRUCell", [X, (3, 2)], 4, 2, each=plain_and(bias=False))
add("LSTMCell", [X], 4, 2, each=plain_and(bias=False))

# Attention


def padding():
    """Each of two sequences keeps one to three of its three positions."""
    return torch.arange(3) >= torch.randint(1, 4, (2, 1))


def future():
    return torch.ones(3, 3, dtype=torch.bool).triu(1)


def _attend(need_weights):
    return lambda layer, x, keys, mask: layer(x, x, x, keys, need_weights, mask)


def _encoder_layer():
    return nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)


QKV, TEXT = [SEQUENCE] * 3, (2, 3, 4)
_options = plain_and(bias=False, add_bias_kv=True, add_zero_attn=True, batch_first=True)
add("MultiheadAttention", QKV, 4, 2, each=_options)
add("MultiheadAttention", QKV, 4, 2, each=[{"dropout": 0.5}], random=True)
add("MultiheadAttention", [SEQUENCE, (5, 2, 3), (5, 2, 2)], 4, 2, each=[{"kdim": 3, "vdim": 2}])
_inputs = [SEQUENCE, padding, future]
add("MultiheadAttention", _inputs, 4, 2, note="masks", call=_attend(True))
add("MultiheadAttention", _inputs, 4, 2, note="masks", call=_attend(False), training=False)
_options = plain_and(norm_first=True, activation="gelu")
add("TransformerEncoderLayer", [SEQUENCE], 4, 2, 4, 0.0, each=_options)
add("TransformerEncoderLayer", [SEQUENCE], 4, 2, 4, each=[{"dropout": 0.1}], random=True)
add("TransformerDecoderLayer", QKV[:2], 4, 2, 4, 0.0, each=plain_and(norm_first=True))
for _training in (True, False):
    _inputs = [TEXT, future, padding]
    add("TransformerEncoder", _inputs, _encoder_layer(), 1, note="masks", training=_training)
add(
    "TransformerEncoder",
    [TEXT, padding],
    *(_encoder_layer(), 1),
    note="padding mask",
    call=lambda layer, x, mask: layer(x, src_key_padding_mask=mask),
    training=False,
)
_layer = nn.TransformerDecoderLayer(4, 2, 4, 0.0)
add("TransformerDecoder", [*QKV[:2], future], _layer, 1, note="mask")
add(
    "Transformer",
    [TEXT, TEXT],
    *(4, 2, 1, 1, 4, 0.0),
    each=[{"batch_first": True}],
    note="causal mask",
    call=lambda layer, x, y: layer(
        x, y, tgt_mask=layer.generate_square_subsequent_mask(3, dtype=x.dtype)
    ),
)

# Distances and losses


def signs():
    return torch.randint(2, (3,)) * 2 - 1


def label_sets():
    """Each row lists up to three of four classes, and ends at its first -1."""
    classes = torch.rand(3, 4).argsort(1)
    return classes.masked_fill(torch.arange(4) == torch.randint(4, (3, 1)), -1)


def _on(*functions):
    """Call a loss on inputs that these functions bring into its domain."""
    return lambda layer, *inputs: layer(
        *(f(x) if f else x for f, x in zip(functions, inputs, strict=True))
    )


def _logs(x):
    return x.log_softmax(-1)


def _shares(x):
    return x.softmax(-1)


def loss_options(**options):
    return [*plain_and(**options), {"reduction": "sum"}, {"reduction": "none"}]


LABELS, WEIGHT = integers(4, 3), torch.tensor([0.5, 1.0, 2.0, 1.5])
add("CosineSimilarity", [X, X])
add("PairwiseDistance", [X, X], each=plain_and(p=1, keepdim=True))
add("L1Loss", [X, X], each=loss_options())
add("MSELoss", [X, X], each=loss_options())
add("SmoothL1Loss", [X, X], each=[*loss_options(beta=0.5), {"beta": 0.0}])
add("HuberLoss", [X, X], each=loss_options(delta=0.5))
_options = loss_options(weight=WEIGHT, ignore_index=1)
add("NLLLoss", [X, LABELS], each=_options, call=_on(_logs, None))
add("NLLLoss", [IMAGE, integers(4, 2, 4, 4)], each=_options[:3], note="images")
add("NLLLoss2d", [IMAGE, integers(4, 2, 4, 4)])
_smooth = [{"label_smoothing": 0.1}, {"label_smoothing": 0.1, "weight": WEIGHT, "ignore_index": 1}]
add("CrossEntropyLoss", [X, LABELS], each=_options + _smooth)
add("CrossEntropyLoss", [(2, 4, 3), integers(4, 2, 3)], each=[{}, _smooth[1]], note="sequences")
add("CrossEntropyLoss", [(4,), integers(4)], note="no batch axis")
_options = plain_and(weight=WEIGHT, label_smoothing=0.1)
add("CrossEntropyLoss", [X, X], each=_options, note="probabilities", call=_on(None, _shares))
if hasattr(nn, "LinearCrossEntropyLoss"):
    _options = plain_and(bias=True, label_smoothing=0.1, options=nn.LinearCrossEntropyOptions())
    add("LinearCrossEntropyLoss", [X, LABELS], 4, 4, each=_options)
add("BCELoss", [X, X], each=loss_options(weight=WEIGHT), call=_on(torch.sigmoid, torch.sigmoid))
_options = loss_options(weight=WEIGHT, pos_weight=WEIGHT)
add("BCEWithLogitsLoss", [X, X], each=_options, call=_on(None, torch.sigmoid))
_options = [{"reduction": "batchmean"}, {"reduction": "none"}]
add("KLDivLoss", [X, X], each=_options, call=_on(_logs, _shares))
add("KLDivLoss", [X, X], each=[{"reduction": "sum", "log_target": True}], call=_on(_logs, _logs))
_options = loss_options(log_input=False, full=True)
add("PoissonNLLLoss", [X, X], each=_options, call=_on(torch.sigmoid, torch.exp))
add("GaussianNLLLoss", [X, X, X], each=loss_options(full=True), call=_on(None, None, torch.exp))
add("SoftMarginLoss", [(3,), signs], each=loss_options(), call=lambda f, x, y: f(x, y.to(x)))
add("HingeEmbeddingLoss", [(3,), signs], each=loss_options(margin=0.5))
add("MarginRankingLoss", [(3,), (3,), signs], each=loss_options(margin=0.5))
add("CosineEmbeddingLoss", [X, X, signs], each=loss_options(margin=-0.5))
add("MultiMarginLoss", [X, LABELS], each=loss_options(p=2, margin=0.5, weight=WEIGHT))
add("MultiLabelMarginLoss", [X, label_sets], each=loss_options())
add("MultiLabelSoftMarginLoss", [X, integers(2, *X)], each=loss_options(weight=WEIGHT))
add("TripletMarginLoss", [X, X, X], each=loss_options(p=1, swap=True))
_options = loss_options(swap=True, distance_function=torch.cdist)
add("TripletMarginWithDistanceLoss", [X, X, X], each=_options)
_inputs = [(6, 2, 4), integers(4, 2, 3, low=1), integers(7, 2, low=5), integers(4, 2)]
add("CTCLoss", _inputs, each=loss_options(zero_infinity=True), call=_on(_logs, None, None, None))
_inputs = [(6, 2, 4), integers(3, 5), constant([6, 5]), constant([3, 2])]
_options = [{"blank": 3}]
add("CTCLoss", _inputs, each=_options, note="joined targets", call=_on(_logs, None, None, None))
_inputs = [(3, 2, 4), constant([[1, 1, 2], [2, 3, 0]]), constant([3, 3]), constant([3, 2])]
_options = [{"zero_infinity": True}]
add("CTCLoss", _inputs, each=_options, note="impossible", call=_on(_logs, None, None, None))
add("AdaptiveLogSoftmaxWithLoss", [X, integers(6, 3)], 4, 6, [2, 4], 2.0, expected=LOOPED)
