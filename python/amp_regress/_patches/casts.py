"""The calls that make a value 16-bit, and the edits that keep it in fp32."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from amp_regress._patches.source import Edit, Node, Source, keyword_of, name_of, receiver_of

FP32 = "torch.float32"
NARROW_DTYPES = ("float16", "half", "bfloat16")

# Without a dtype, these take the default one or their argument's.
_FACTORIES = re.compile(r"(new_)?(zeros|ones|empty|full|tensor)(_like)?|eye|linspace|logspace")
_COPIES = ("clone", "deepcopy")
_NO_CASTS = ("autocast", "finfo", "view")


class Cast(NamedTuple):
    source: Source
    call: cst.Call
    widened: list[Edit]
    dropped: list[Edit]
    """Empty if the call does more than cast."""


def may_be_narrow(source: Source, dtype: Node) -> bool:
    if isinstance(dtype, cst.IfExp):
        return may_be_narrow(source, dtype.body) or may_be_narrow(source, dtype.orelse)
    if isinstance(dtype, cst.BooleanOperation):
        return may_be_narrow(source, dtype.left) or may_be_narrow(source, dtype.right)
    if (value := source.value_of(dtype)) is not None:
        return value.kind == "dtype" and value.is_narrow
    if isinstance(dtype, cst.Attribute) and name_of(dtype) == "dtype":
        owner = source.value_of(dtype.value)
        return owner is None or owner.is_narrow or owner.is_module
    if isinstance(dtype, cst.SimpleString):
        return dtype.evaluated_value in (*NARROW_DTYPES, "auto")
    return name_of(dtype) in NARROW_DTYPES or "dtype" in name_of(dtype).lower()


def casts_in(source: Source, node: Node, with_factories: bool) -> Iterator[Cast]:
    """In the order that they run. A factory makes a tensor without saying that it is 16-bit."""
    for call in sorted(source.all(cst.Call, node), key=lambda each: source.span_of(each)[1]):
        if _is_plain_cast(source, call):
            dropped = [source.replace_method(call, "")]
            is_widened_next = name_of(source.parent(call)) == "float"
            widened = dropped if is_widened_next else [source.replace_method(call, ".float()")]
            yield Cast(source, call, widened, dropped)
        elif edits := _with_fp32_argument(source, call) or (
            _made_in_fp32(source, call) if with_factories else []
        ):
            yield Cast(source, call, edits, [])


def _is_plain_cast(source: Source, call: cst.Call) -> bool:
    if receiver_of(call) is None:
        return False
    match name_of(call), call.args:
        case "half" | "bfloat16", []:
            return True
        case "to" | "type", [cst.Arg(value=dtype)]:
            return may_be_narrow(source, dtype)
        case "type_as", [cst.Arg(value=other)]:
            return (value := source.value_of(other)) is None or value.is_narrow
    return False


def _with_fp32_argument(source: Source, call: cst.Call) -> list[Edit]:
    name = name_of(call)
    for argument in call.args if name not in _NO_CASTS else ():
        is_positional = argument.keyword is None and name in ("to", "set_default_dtype")
        if is_positional or name_of(argument.keyword) in ("dtype", "torch_dtype"):
            if may_be_narrow(source, argument.value):
                return [source.replace(argument.value, FP32)]
            other = source.value_of(argument.value)
            if is_positional and other is not None and other.kind == "tensor" and other.is_narrow:
                return source.append(argument.value, f".device, {FP32}")
    return []


def _made_in_fp32(source: Source, call: cst.Call) -> list[Edit]:
    if name_of(call) in _COPIES:
        is_cast_next = name_of(source.parent(call)) in ("to", "float", *NARROW_DTYPES)
        return [] if is_cast_next else source.append(call, ".float()")
    dtype = keyword_of(call, "dtype")
    is_chosen = dtype is not None and re.fullmatch(r"torch\.\w+", source.text_of(dtype))
    if _FACTORIES.fullmatch(name_of(call)) and not is_chosen:
        return [source.set_keyword(call, "dtype", FP32)]
    return []
