"""Fixes the Python floats of a captured graph, such as a norm's epsilon.

With `dynamic=True`, torch makes every float an input. When it later finds one that an operator needs as a constant, it
fixes that and traces the whole program again, which nearly doubles the time of the first call.
"""

import torch
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, detect_fake_mode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import guard_scalar


def fix_floats(module: GraphModule) -> None:
    """Replaces each float by its value, under a guard. If that fails, the next graph is left with torch's choice."""
    compilation, mode = CompileContext.current_compile_id(), detect_fake_mode()
    if compilation is None or compilation.frame_compile_id or mode is None or mode.shape_env is None:
        return
    for node in module.graph.find_nodes(op="placeholder"):
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if isinstance(number, torch.SymFloat) and all(user.target == "item" for user in node.users):
            for user in list(node.users):
                user.replace_all_uses_with(guard_scalar(number))
                module.graph.erase_node(user)
    module.recompile()
    for symbol, value in mode.shape_env.backed_var_to_val.items():
        if value.is_Float:
            TensorifyState.specialize(str(symbol))
