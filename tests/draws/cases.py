"""Draw one call: a verb, its options, a model, a form of data, and torch's settings around it."""

import copy
import dataclasses
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves

from tests.draws import surroundings
from tests.draws.models import Drawn, draw_model

VERB_ODDS = {
    "run": 2,
    "gradient": 1,
    "jacobian": 1,
    "client_grads": 2,
    "client_stats": 3,
    "evaluate": 1,
    "curvature": 1,
    "adapt": 3,
    "maml": 4,
    "federated_round": 4,
}
TRAINING_VERBS = ("adapt", "maml", "federated_round")
TRANSFORMS = ("func.grad", "func.jvp", "func.vmap")
VMAP_OPTIONS = (None, None, True, False)
STATISTICS = ("gram", "per_parameter", "squares", "dot", "sketch")
MIXES_EXAMPLES = ("batch norm", "checkpointed batch norm", "instance norm", "running mean")
FUSED_NORMS = (*MIXES_EXAMPLES[:3], "layer norm", "group norm", "transformer")
"""Parts whose third derivative torch gets wrong, so that the plain loop has none."""


class Pieces(NamedTuple):
    """The micro-batches of one step."""

    batches: list


@dataclasses.dataclass
class Case:
    """All that was drawn. A field that has its default is left out of the `repr`.

    Attributes:
        form: How the clients' data is passed.
        time: How a client's batches for its steps are passed.
        derivative: How the results are differentiated, if they are.
        only: The names that the verb is given as `only`, if any.
        stacked_changes: Whether what is added to the model has a row for each client.
        made_weights: Whether the verb gets computed weights, and so must keep a graph unasked.
        eager_factors: Whether the inner steps are to stay factored. Most of the options that would
            make them dense are then left out.
        tensors: Every tensor that the call is made of. `data[i][t]` is client `i`'s step `t`.
            Shared data has one client's.
        moving: The paths of the `tensors` that the results are differentiated by.
    """

    seed: int
    verb: str
    model: Drawn = None
    training: bool = True
    dropout: float = 0.0
    frozen: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    count: int = 1
    stacked_model: bool = False
    stacked_changes: bool = False
    made_weights: bool = False

    loss: Callable[..., Any] = None
    has_aux: bool = False
    penalty: bool = False
    shared_client_args: bool = False

    form: str = "single"
    time: str = "same"
    steps: int = 1
    separable: bool = False
    strided: bool = False
    piece_weights: tuple[float, ...] = ()

    rule: str = ""
    max_norm: float = 0.0
    schedule: bool = False
    slower_biases: bool = False
    first_order: bool = False
    proximal: float = 0.0
    method: str = "Reverse"
    stacked_state: bool = False
    stacked_updater: bool = False

    statistics: tuple[str, ...] = ()
    clip_each: bool = False
    kind: str = ""
    backward: bool = False
    keep_clients: bool = False
    transform: bool = False
    sick_client: int | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    derivative: str = ""
    grad_mode: str = "enable_grad"
    setting: str = "nothing"
    accelerators: bool = True
    small_limits: bool = False
    eager_factors: bool = False

    tensors: dict[str, Any] = dataclasses.field(default_factory=dict)
    moving: tuple[str, ...] = ()
    nets: list[torch.nn.Module] = dataclasses.field(default_factory=list)

    @property
    def trainable(self):
        return [name for name, p in self.model.net.named_parameters() if p.requires_grad]

    @property
    def chosen(self):
        """The names of the parameters that the verb takes gradients by."""
        return list(self.only) or self.trainable

    @property
    def healthy(self):
        return [index for index in range(self.count) if index != self.sick_client]

    @property
    def is_stack(self):
        return self.stacked_model or self.stacked_changes

    def __repr__(self):
        shown = {"model": self.model.parts}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name not in ("model", "loss", "tensors", "nets") and value != field.default:
                shown[field.name] = value
        shown["given"] = [name for name, tree in self.tensors.items() if tree_leaves(tree)]
        shown["moving"] = sorted({path.split("'")[1] for path in self.moving})
        return f"Case({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


class Dice(random.Random):
    def odds(self, probability):
        return self.random() < probability


def draw_case(seed):
    dice = Dice(seed)
    torch.manual_seed(seed)
    (verb,) = dice.choices(list(VERB_ODDS), VERB_ODDS.values())
    case = Case(seed=seed, verb=verb)
    case.eager_factors = verb in TRAINING_VERBS and dice.odds(0.5)
    _draw_model(case, dice)
    _draw_clients(case, dice)
    _draw_changes(case, dice)
    _draw_surroundings(case, dice)
    _draw_loss(case, dice)
    _draw_data(case, dice)
    _draw_options(case, dice)
    if verb in TRAINING_VERBS:
        _draw_training(case, dice)
    if verb in ("federated_round", "evaluate"):
        _draw_local_tensors(case, dice)
    if verb == "federated_round":
        case.keep_clients = dice.odds(0.4)
        case.transform = dice.odds(0.25)
    if verb in ("federated_round", "client_stats") and dice.odds(0.25):
        _draw_sick_client(case, dice)
    if case.derivative:
        _draw_moving_tensors(case, dice)
    return case


def _normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def _uniform(*shape):
    return torch.rand(shape, dtype=torch.float64)


def _draw_model(case, dice):
    case.dropout = 0.3 if dice.odds(0.15) else 0.0
    case.model = draw_model(dice, case.dropout)
    case.training = case.dropout > 0 or dice.odds(0.8)
    net = case.model.net.train(case.training)
    if dice.odds(0.25):
        case.frozen = tuple(name for name in case.trainable[:-1] if dice.odds(0.3))
    for name in case.frozen:
        net.get_parameter(name).requires_grad_(False)
    if case.verb not in ("run", "evaluate") and dice.odds(0.2):
        names = [name for name, _ in net.named_parameters()]
        case.only = tuple(name for name in names if dice.odds(0.3) or name == case.trainable[-1])


def _draw_clients(case, dice):
    needs_members = case.verb in ("run", "adapt")
    if case.verb not in ("gradient", "jacobian") and not (needs_members and dice.odds(0.35)):
        case.count = 34 if dice.odds(0.01) else dice.choice([1, 2, 2, 3, 3, 5])
        case.stacked_updater = case.verb in TRAINING_VERBS and dice.odds(0.15)
        must_stack = needs_members and not case.stacked_updater
        if must_stack or (case.verb != "curvature" and dice.odds(0.25)):
            case.stacked_changes = dice.odds(0.1 if case.eager_factors else 0.5)
            case.stacked_model = not case.stacked_changes or dice.odds(0.3)
        forms = ["stacked", "stacked"]
        if case.verb != "run":
            forms += ["list", "ragged", "ragged", "generator"]
        if case.verb != "run" and not case.model.has(*MIXES_EXAMPLES):
            forms.append(dice.choice(["examples", "loaded examples"]))
        if case.is_stack or case.stacked_updater:
            forms += ["shared", "shared"]
        case.form = dice.choice(forms)

    net = case.model.net
    case.nets = [copy.deepcopy(net) for _ in range(case.count if case.stacked_model else 1)]
    for member in case.nets:
        for param in member.parameters():
            param.detach().add_(torch.randn_like(param) / 30)
    case.tensors["params"] = [dict(member.named_parameters()) for member in case.nets]
    case.tensors["buffers"] = [dict(member.named_buffers()) for member in case.nets]


def _draw_changes(case, dice):
    """Draw what `Model.add` gets: for some parameters, two factors or one tensor."""
    if not (case.stacked_changes or dice.odds(0.05 if case.eager_factors else 0.2)):
        return
    params = case.tensors["params"][0]
    names = [name for name in params if dice.odds(0.5)] or [next(iter(params))]
    case.tensors["changes"] = {}
    for name in names:
        has_rows = case.stacked_changes and (name == names[0] or dice.odds(0.7))
        rows = (case.count,) if has_rows else ()
        shape = params[name].shape
        if len(shape) > 1 and dice.odds(0.8):
            rank = dice.choice([1, 2])
            left, right = _normal(*rows, shape[0], rank), _normal(*rows, rank, shape[1:].numel())
            case.tensors["changes"][name] = (left / 6, right / 6)
        else:
            case.tensors["changes"][name] = (_normal(*rows, *shape) / 30,)


def _draw_surroundings(case, dice):
    if dice.odds(0.15):
        case.grad_mode = dice.choice(["no_grad", "inference_mode"])
    elif case.verb != "curvature" and dice.odds(0.85 if case.verb in ("adapt", "maml") else 0.55):
        case.derivative = dice.choice(["backward"] * 7 + ["twice", *TRANSFORMS])
        if case.derivative == "twice" and (case.dropout or case.model.has(*FUSED_NORMS)):
            case.derivative = "backward"
        if case.derivative == "func.vmap" and case.dropout:
            case.derivative = "func.grad"
        is_transform = case.derivative.startswith("func.")
        case.made_weights = is_transform or case.verb == "evaluate" or dice.odds(0.2)
    if dice.odds(0.5):
        case.setting = dice.choice(list(surroundings.SETTINGS))
    has_transform = case.derivative in TRANSFORMS or case.model.has("slope")
    if has_transform and case.setting in surroundings.NOT_UNDER_TRANSFORMS:
        case.setting = "nothing"
    case.accelerators = dice.odds(0.9)
    case.small_limits = dice.odds(0.3) and not any("96" in part for part in case.model.parts)


def _draw_loss(case, dice):
    has_aux = case.has_aux = case.verb != "jacobian" and dice.odds(0.3)
    reduction = "none" if case.verb == "jacobian" else "mean"
    penalty = case.penalty = dice.odds(0.15)

    def loss(net, batch, *factors):
        x, y = batch.values() if isinstance(batch, dict) else batch
        logits = net(x)
        value = F.cross_entropy(logits, y, reduction=reduction)
        for factor in factors:
            value = value * factor.square().mean()
        if penalty:
            value = value + sum(param.square().sum() for param in net.parameters()) / 100
        if has_aux:
            return value, {"logits": logits.mean(0)}
        return value

    case.loss = loss
    case.tensors["args"] = (1 + _normal(2) / 5,) if dice.odds(0.3) else ()
    case.tensors["client_args"] = ()
    if case.form != "single" and dice.odds(0.3):
        case.shared_client_args = case.is_stack and dice.odds(0.3)
        rows = () if case.shared_client_args else (case.count,)
        case.tensors["client_args"] = (1 + _normal(*rows, 2) / 5,)


def _draw_data(case, dice):
    mixes_examples = case.training and case.model.has(*MIXES_EXAMPLES, "spectral norm")
    is_examples = case.form.endswith("examples")
    is_ragged = case.form in ("ragged", "generator")
    case.separable = case.form in ("list", "ragged", "generator") and dice.odds(0.4)
    case.separable &= not mixes_examples
    case.strided = case.form == "stacked" and dice.odds(0.3)
    if case.verb in TRAINING_VERBS:
        case.time = "same" if is_examples else dice.choice(["same", "per_step", "steps"])
        case.steps = dice.choice([1, 2, 2, 3])
    takes_pieces = case.verb not in ("run", "evaluate", "jacobian") and case.time != "per_step"
    if takes_pieces and not (case.separable or is_examples):
        case.piece_weights = dice.choice([(1.0, 2.0), (3.0, 0.0)]) if dice.odds(0.15) else ()

    has_own_steps = is_ragged and case.verb == "federated_round"
    is_dict = dice.odds(0.2)
    # The statistics of two examples magnify rounding.
    fewest = 3 if case.model.has(*MIXES_EXAMPLES) else 1
    common_size = 1 if is_examples else dice.randint(fewest, 3)

    def whole_batch(size):
        x, y = case.model.inputs(size), torch.randint(3, (size,))
        return {"x": x, "y": y} if is_dict else (x, y)

    def batch(size):
        if case.piece_weights:
            return Pieces([whole_batch(size), whole_batch(size + 1)])
        return whole_batch(size)

    def size():
        return dice.randint(fewest, 4) if is_ragged else common_size

    def batches_of_a_client():
        own_size = size()
        if case.time == "same":
            return [batch(own_size)]
        steps = dice.randint(1, 3) if has_own_steps else case.steps
        last_size = own_size + 1 if case.time == "steps" else own_size
        return [*(batch(own_size) for _ in range(steps - 1)), batch(last_size)]

    count = 1 if case.form == "shared" else case.count
    case.tensors["data"] = [batches_of_a_client() for _ in range(count)]
    if case.verb == "maml":
        case.tensors["query"] = [whole_batch(size()) for _ in range(count)]


def _draw_options(case, dice):
    if case.verb == "run":
        return
    if case.verb in ("gradient", "client_grads") and not case.piece_weights and dice.odds(0.3):
        case.options["factored"] = True
    if case.verb in ("adapt", "maml") and not case.eager_factors and dice.odds(0.3):
        case.options["record"] = True
    if case.form != "single":
        case.options["vmap"] = dice.choice([None, True] if case.eager_factors else VMAP_OPTIONS)
        case.options["chunk_size"] = dice.choice([None, None, None, 1, 2, 50])
    if case.verb == "jacobian":
        case.options["chunk_size"] = dice.choice([None, None, 1, 2])
    if case.verb not in ("gradient", "jacobian", "curvature") and dice.odds(0.06):
        case.options["compile"] = True
    takes_weights = case.verb in ("client_grads", "client_stats", "federated_round")
    takes_create_graph = takes_weights or case.verb == "jacobian"
    if takes_create_graph and case.derivative and not case.made_weights:
        case.options["create_graph"] = True

    if takes_weights and dice.odds(0.5):
        case.tensors["weights"] = _uniform(case.count) + 0.1
        if case.count > 1 and dice.odds(0.4):
            case.tensors["weights"][dice.randrange(case.count)] = 0
    if takes_weights and dice.odds(0.4):
        case.tensors["clip"] = torch.tensor(dice.choice([0.05, 0.7]), dtype=torch.float64)
        case.clip_each = case.verb == "client_stats" and dice.odds(0.3)

    if case.verb == "client_stats":
        case.statistics = tuple(name for name in STATISTICS if dice.odds(0.35))
    if case.verb == "curvature":
        case.kind = dice.choice(["hessian", "fisher"])
    if case.verb == "curvature" or "dot" in case.statistics:
        rows = dice.choice([(), (9,) if case.verb == "client_stats" else (2,)])
        params = case.tensors["params"][0]
        case.tensors["vectors"] = {k: _normal(*rows, *params[k].shape) for k in case.chosen}


def _draw_training(case, dice):
    linear_rules = ["sgd", "momentum", "nesterov"]
    case.rule = dice.choice(linear_rules + ["sgd" if case.eager_factors else "adamw"] * 2)
    case.max_norm = 0.5 if dice.odds(0.2) else 0.0
    case.first_order = dice.odds(0.25)
    case.proximal = 0.3 if dice.odds(0.25) else 0.0
    if dice.odds(0.4):
        case.method = dice.choice(["Checkpoint", "one slot", "stored on the CPU", "Truncate"])

    if case.stacked_updater:
        case.tensors["lr"] = 0.05 + _uniform(case.count) / 10
    elif dice.odds(0.4):
        case.tensors["lr"] = torch.tensor(0.1, dtype=torch.float64)
    else:
        case.schedule = dice.odds(0.3)
    has_biases = {name.endswith("bias") for name in case.chosen} == {True, False}
    case.slower_biases = has_biases and not case.schedule and dice.odds(0.15)

    if case.rule != "sgd" and not (case.max_norm or case.eager_factors) and dice.odds(0.5):
        if case.verb == "maml":
            case.stacked_state = case.is_stack
        else:
            case.stacked_state = case.form != "single" and dice.odds(0.5)
        rows = (case.count,) if case.stacked_state else ()
        params = case.tensors["params"][0]
        case.tensors["state"] = {k: _uniform(*rows, *params[k].shape) for k in case.chosen}
    if case.verb == "maml" and case.derivative == "backward":
        case.backward = dice.odds(0.3)


def _draw_local_tensors(case, dice):
    if case.is_stack or not dice.odds(0.3):
        return
    case.tensors["local"] = {}
    for name, tensor in (case.tensors["params"][0] | case.tensors["buffers"][0]).items():
        if tensor.is_floating_point() and dice.odds(0.3):
            case.tensors["local"][name] = tensor.detach() + _uniform(case.count, *tensor.shape) / 30


def _draw_sick_client(case, dice):
    case.options["nonfinite"] = "drop"
    client = dice.randrange(case.count)
    x = tree_leaves(case.tensors["data"][client % len(case.tensors["data"])][-1])[0]
    if len(case.tensors["data"]) > 2 and x.is_floating_point():
        case.sick_client = client
        x.fill_(torch.nan)


def _draw_moving_tensors(case, dice):
    odds = {"params": 1.0, "data": 0.2, "query": 0.2, "buffers": 0.0, "vectors": 0.3}
    sources = {name for name in case.tensors if dice.odds(odds.get(name, 0.7))}

    moving = []
    for path, tensor in tree_flatten_with_path(case.tensors)[0]:
        source = path[0].key
        is_constant = source in ("params", "local") and path[-1].key not in case.trainable
        if source in sources and tensor.is_floating_point() and not is_constant:
            moving.append((keystr(path), tensor.requires_grad_()))
    case.moving = tuple(path for path, _ in moving)

    is_small = sum(tensor.numel() for _, tensor in moving) < 300
    can_go_forward = is_small and not sources & {"data", "query"}
    if case.rule and can_go_forward and case.derivative == "backward" and dice.odds(0.2):
        case.method = "Forward"
