"""Cut a model that torch.fx can trace.

A layer starts wherever a weight matrix or a kernel is first used. It takes, as a tuple, the values that
are alive at that point. Train mode and eval mode are traced apart, and are cut at the same places.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fourways.cut.layers import Layers, Named, in_modes_of, modes_restored

Landmark = Tensor | str  # a weight or a module's name; a layer may start where one is first used


class Starts(NamedTuple):
    """Where the layers start."""

    layer_of: dict[Landmark, int]  # the layer that each landmark starts
    layers: int
    at_every_module: bool  # whether a module without a weight matrix starts a layer too


@torch.enable_grad()  # so that a constant shows whether it was computed from the weights
def layers_of(model: nn.Module, least: int, keywords: list[str] | None) -> Layers:
    """The model as layers that share its parameters. If it has under `least`, every module starts one."""
    train_graph = trace(model, keywords, training=True)
    eval_graph = trace(model, keywords, training=False)
    starts = find_starts(model, train_graph, at_every_module=False)
    if starts.layers < least:
        starts = find_starts(model, train_graph, at_every_module=True)
    train_pieces = split(train_graph, assign_nodes(model, train_graph, starts), starts.layers)
    eval_pieces = split(eval_graph, assign_nodes(model, eval_graph, starts), starts.layers)

    state = model.state_dict(keep_vars=True)
    layers = []
    for train_piece, eval_piece in zip(train_pieces, eval_pieces, strict=True):
        layers.append(Layer(model, train_piece, eval_piece, saved_names=state.keys()))
    for name, layer in homes_for_the_rest(layers, state).items():
        layer.adopt(name, state[name])
    return in_modes_of(model, layers)


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, keywords: list[str] | None) -> None:
        super().__init__()
        self.keywords = keywords or []

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """A layer of peft stays whole, as a graph would freeze the switch that turns its adapters off."""
        return hasattr(module, "adapter_layer_names") or super().is_leaf_module(module, name)

    def create_arg(self, value: Any) -> Any:
        """A device, as in `x.to(self.device)`, becomes that of a constant, which moves with its layer."""
        if isinstance(value, torch.device):
            constant = super().create_arg(torch.empty(0))
            return self.create_node("call_function", getattr, (constant, "device"), {})
        return super().create_arg(value)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Call the model with one input, or with its entries, so that other arguments keep their defaults."""

        def call_with_keywords(root: nn.Module, inputs: Any) -> Any:
            return root_fn(root, **{key: inputs[key] for key in self.keywords})

        function = call_with_keywords if self.keywords else root_fn
        inputs = self.create_proxy("placeholder", "inputs", (), {})
        return function, [self.root, inputs]


def trace(model: nn.Module, keywords: list[str] | None, training: bool) -> fx.Graph:
    """The model's graph in one mode. What the user has left in eval mode within a training model stays so."""
    left_in_eval = [module for module in model.modules() if model.training and not module.training]
    with modes_restored(model):
        model.train(training)
        for module in left_in_eval:
            module.training = False
        return Tracer(keywords).trace(model)


def find(model: nn.Module, node: fx.Node) -> Any:
    """The module or the attribute that a node names."""
    return operator.attrgetter(str(node.target))(model)


def landmarks(model: nn.Module, node: fx.Node, at_every_module: bool) -> list[Landmark]:
    """The matrices and kernels that a node uses, and with `at_every_module` the module that it calls."""
    used = [find(model, source) for source in node.all_input_nodes if source.op == "get_attr"]
    if node.op == "call_module":
        used += find(model, node).parameters()
    found: list[Landmark] = [value for value in used if isinstance(value, nn.Parameter) and value.dim() > 1]
    if at_every_module and node.op == "call_module":
        found.append(str(node.target))
    return found


def find_starts(model: nn.Module, graph: fx.Graph, at_every_module: bool) -> Starts:
    """A node starts a layer if it has landmarks, and none of them has started one before."""
    layer_of: dict[Landmark, int] = {}
    layers = 0
    for node in graph.nodes:
        found = landmarks(model, node, at_every_module)
        if found and not any(landmark in layer_of for landmark in found):
            for landmark in found:
                layer_of[landmark] = layers
            layers += 1
    return Starts(layer_of, max(1, layers), at_every_module)


def assign_nodes(model: nn.Module, graph: fx.Graph, starts: Starts) -> dict[fx.Node, int]:
    """The layer of each node. An attribute has none, as each layer that uses it fetches it."""
    layer_of = {}
    layer = 0
    for node in graph.nodes:
        if node.op == "get_attr":
            continue
        for landmark in landmarks(model, node, starts.at_every_module):
            layer = max(layer, starts.layer_of.get(landmark, 0))
        layer_of[node] = starts.layers - 1 if node.op == "output" else layer
    return layer_of


def split(graph: fx.Graph, layer_of: dict[fx.Node, int], layers: int) -> list[fx.Graph]:
    """A graph for each layer. It passes on the values that later layers use."""
    last_use = {node: max((layer_of[user] for user in node.users), default=-1) for node in layer_of}
    pieces = []
    received: list[fx.Node] = []
    for layer in range(layers):
        own = [node for node in graph.nodes if layer_of.get(node) == layer]
        passed_on = [node for node in received + own if last_use[node] > layer]
        is_last = layer == layers - 1
        pieces.append(make_piece(received, own, None if is_last else passed_on))
        received = passed_on
    return pieces


def make_piece(received: list[fx.Node], own: list[fx.Node], passed_on: list[fx.Node] | None) -> fx.Graph:
    """A graph that unpacks the values of `received`, runs `own` and returns the values of `passed_on`.

    The first piece gets the model's inputs instead. The last has the model's own output, and no `passed_on`.
    """
    piece = fx.Graph()
    values = piece.placeholder("values")
    copies = {}
    for index, node in enumerate(received):
        copies[node] = piece.call_function(operator.getitem, (values, index))

    def copy_of(argument: fx.Node) -> fx.Node:
        return piece.node_copy(argument) if argument.op == "get_attr" else copies[argument]

    for node in own:
        copies[node] = values if node.op == "placeholder" else piece.node_copy(node, copy_of)
        copies[node].type = None  # the model's annotations need not hold for a piece
    if passed_on is not None:
        piece.output(tuple(copies[node] for node in passed_on))
    return piece


class Layer(Named):
    """Runs one piece of the graph for each mode, and holds what they use under the model's own names."""

    def __init__(
        self, model: nn.Module, train_graph: fx.Graph, eval_graph: fx.Graph, saved_names: Collection[str]
    ) -> None:
        """`saved_names` are the keys of the model's `state_dict()`."""
        super().__init__()
        self.train_forward = forward_function(model, train_graph)
        self.eval_forward = forward_function(model, eval_graph)
        used = {}
        for node in [*train_graph.nodes, *eval_graph.nodes]:
            if node.op in ("call_module", "get_attr"):
                used[node.target] = find(model, node)
        for name in sorted(used):  # a module comes before its own attributes
            if isinstance(used[name], Tensor) and used[name].grad_fn:
                raise ValueError("it computes with weights in a way that tracing would turn into a constant")
            self.adopt(name, used[name], persistent=name in saved_names)

    def forward(self, values: Any) -> Any:
        if self.training:
            return self.train_forward(self, values)
        return self.eval_forward(self, values)


def forward_function(model: nn.Module, graph: fx.Graph) -> Callable[[Any, Any], Any]:
    """The graph's code as a plain function, whose first argument is the module that holds the weights."""
    return type(fx.GraphModule(model, graph)).forward


def homes_for_the_rest(layers: list[Layer], state: dict[str, Any]) -> dict[str, Layer]:
    """A layer for each entry of the model's state that no graph uses under that name.

    A second name of a tensor goes to a layer that has the tensor. An unused entry goes to the last layer.
    """
    held_names = set()
    holder_of = {}  # by the value's id
    for layer in layers:
        for name, value in layer.state_dict(keep_vars=True).items():
            held_names.add(name)
            holder_of[id(value)] = layer
    rest = sorted(state.keys() - held_names)
    return {name: holder_of.get(id(state[name]), layers[-1]) for name in rest}
