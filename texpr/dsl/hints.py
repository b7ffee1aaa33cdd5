"""Says what to write where a user treats a symbolic value as an array of NumPy or torch."""

import sys

_ALIASES = {"permute": "x.transpose", "view": "x.reshape", "to": "x.astype", "size": "x.shape", "dim": "x.ndim"}
_ALIASES |= {"unsqueeze": "tx.ops.expand_dims", "clamp": "tx.clip", "cumsum": "tx.scan", "cat": "tx.ops.concatenate"}


def spelling_of(name: str) -> str | None:
    """Returns texpr's function for one of NumPy or torch, if it has one."""
    for prefix, module in (("tx", "texpr"), ("tx.ops", "texpr.ops")):
        if name in getattr(sys.modules.get(module), "__all__", ()):
            return f"{prefix}.{name}"
    return _ALIASES.get(name)


def hint_for(error: Exception) -> str:
    """Returns what to add to one of Python's own complaints about a line of an op."""
    text, name = str(error), getattr(error, "name", None)
    if isinstance(error, NameError) and ("free variable" in text or isinstance(error, UnboundLocalError)):
        return (
            ". A formula cannot read the tensor that it defines. For a recurrence such as h = a * h + b, write a step "
            "for tx.recur; for a running sum, product or extreme, use tx.scan"
        )
    if "__array_ufunc__" in text or "must be Tensor, not" in text:
        return ". Use texpr's functions, which have NumPy's names: tx.exp(x) for np.exp(x) or torch.exp(x)"
    is_ours = type(getattr(error, "obj", None)).__module__.startswith("texpr.dsl")
    if isinstance(error, AttributeError) and is_ours and name and (spelling := spelling_of(name)):
        return f". Write {spelling}" + ("" if spelling.startswith("x.") else "(x, ...)")
    return ""
