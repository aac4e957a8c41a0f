"""Cut a model that torch.fx can trace.

A layer starts wherever a weight matrix or kernel is first used. The values that are alive at
that point are the tuple that it takes. Train and eval mode are traced apart and cut alike.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from fourways.cut.layers import Layers, Named


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, keywords: list[str] | None) -> None:
        super().__init__()
        self.keywords = keywords

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """A layer of peft stays whole, as a graph would fix the switch that turns its adapters off."""
        return hasattr(module, "adapter_layer_names") or super().is_leaf_module(module, name)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """Call the model with one input, or its entries, so that other arguments keep their defaults."""

        def unpacking(root: nn.Module, inputs: Any) -> Any:
            return root_fn(root, **{key: inputs[key] for key in self.keywords or []})

        inputs = self.create_proxy("placeholder", "inputs", (), {})
        return unpacking if self.keywords else root_fn, [self.root, inputs]


class Layer(Named):
    """Holds what its two graphs use, under the model's own names."""

    def __init__(self, model: nn.Module, graphs: dict[bool, fx.Graph], stored: Mapping[str, Any]) -> None:
        super().__init__()
        self.forwards = {mode: type(fx.GraphModule(model, graph)).forward for mode, graph in graphs.items()}
        nodes = [node for graph in graphs.values() for node in graph.nodes]
        for name in sorted({node.target for node in nodes if node.op in ("call_module", "get_attr")}):
            if getattr(value := find(model, name), "grad_fn", None):
                raise ValueError("it computes with weights in a way that tracing would turn into a constant")
            self.adopt(name, value, name in stored)

    def forward(self, values: Any) -> Any:
        return self.forwards[self.training](self, values)


def find(model: nn.Module, name: Any) -> Any:
    return functools.reduce(getattr, name.split("."), model)


def weights_used(model: nn.Module, node: fx.Node) -> list[Tensor]:
    used = [find(model, source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    if node.op == "call_module":
        used += find(model, node.target).parameters()
    return [weight for weight in used if isinstance(weight, nn.Parameter) and weight.dim() > 1]


def split(graph: fx.Graph, layer_of: dict[fx.Node, int], count: int) -> list[fx.Graph]:
    """A graph for each layer. Attributes are fetched where they are used, and never passed on."""
    last_use = {node: max((layer_of[user] for user in node.users), default=-1) for node in layer_of}
    graphs: list[fx.Graph] = []
    alive: list[fx.Node] = []
    for number in range(count):
        piece = fx.Graph()
        values = fx.Proxy(piece.placeholder("values"))
        copies = {node: values[i].node for i, node in enumerate(alive)}  # type: ignore[index]

        def copy_of(node: fx.Node, piece: fx.Graph = piece, copies: Any = copies) -> fx.Node:
            return piece.node_copy(node) if node.op == "get_attr" else copies[node]

        for node in (node for node, layer in layer_of.items() if layer == number):
            copies[node] = values.node if node.op == "placeholder" else piece.node_copy(node, copy_of)
            copies[node].type = None
        alive = [node for node in copies if last_use[node] > number]
        if number < count - 1:
            piece.output(tuple(copies[node] for node in alive))
        graphs.append(piece)
    return graphs


@torch.enable_grad()  # so that a constant shows whether it comes from the weights
def layers_of(model: nn.Module, least: int, keywords: list[str] | None) -> Layers:
    """The model as layers that share its parameters. With too few, every module starts one."""
    graphs = {}
    modes = {module: module.training for module in model.modules()}
    try:
        for training in True, False:
            graphs[training] = Tracer(keywords).trace(model.train(training))
    finally:
        for module, training in modes.items():
            module.training = training

    def marks(node: fx.Node, fine: bool) -> list[Any]:
        return [*weights_used(model, node), *([node.target] if fine and node.op == "call_module" else [])]

    for fine in False, True:
        starts: dict[Any, int] = {}  # the layer in which a weight or a module is first used
        numbers = itertools.count()
        for node in graphs[True].nodes:
            if (found := marks(node, fine)) and not any(mark in starts for mark in found):
                starts |= dict.fromkeys(found, next(numbers))
        if (count := max(1, next(numbers))) >= least:
            break
    pieces = {}
    for training, graph in graphs.items():
        layer_of = {}
        number = 0
        for node in (node for node in graph.nodes if node.op != "get_attr"):
            number = max([number, *(starts.get(mark, 0) for mark in marks(node, fine))])
            layer_of[node] = count - 1 if node.op == "output" else number
        pieces[training] = split(graph, layer_of, count)

    stored = model.state_dict(keep_vars=True)
    layers = Layers(*(Layer(model, {mode: pieces[mode][i] for mode in pieces}, stored) for i in range(count)))
    holders = {id(v): layer for layer in layers for v in layer.state_dict(keep_vars=True).values()}
    for name in sorted(stored.keys() - layers.state_dict().keys()):  # unused, or a second name
        holder: Any = holders.get(id(stored[name]), layers[-1])
        holder.adopt(name, stored[name], persistent=True)
    return layers.train(model.training)
