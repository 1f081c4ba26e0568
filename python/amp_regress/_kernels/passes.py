"""What is worked out once for a kernel, ahead of its first launch."""

from collections.abc import Iterable

from amp_regress._kernels.ir import ENTRY, BasicBlock, Kernel, Op, Region, ops_in


def prepare(kernel: Kernel, fuses_multiply_add: bool) -> None:
    regions = [*kernel.functions.values(), *(each for op in kernel.ops() for each in op.regions)]
    for region in regions if fuses_multiply_add else ():
        for block in region.values():
            _fuse_multiply_add(block)
    for region in regions:
        _find_last_uses(region)
    kernel.runs_in_order = any(map(_is_a_message, kernel.ops()))
    kernel.written = _written_parameters(kernel)


def _fuse_multiply_add(block: BasicBlock) -> None:
    """A fused 16-bit product is not rounded, and cannot overflow. In fp32 only a last bit moves."""
    products = {op.results[0]: op for op in block.ops if op.name == "arith.mulf"}
    for op in block.ops:
        if op.name not in ("arith.addf", "arith.subf") or op.type.element not in ("f16", "bf16"):
            continue
        left, right = op.operands
        is_sum = op.name == "arith.addf"
        if left in products:
            op.name = "fused.product_plus" if is_sum else "fused.product_minus"
            op.operands = [*products[left].operands, right]
        elif right in products:
            op.name = "fused.product_plus" if is_sum else "fused.minus_product"
            op.operands = [*products[right].operands, left]


def _uses(op: Op) -> set[str]:
    inner = (each for region in op.regions for each in ops_in(region))
    return {name for each in (op, *inner) for name in each.operands}


def _find_last_uses(region: Region) -> None:
    uses = {op: _uses(op) for block in region.values() for op in block.ops}
    for block in region.values():
        others = (op for other in region.values() if other is not block for op in other.ops)
        needed = {name for op in others for name in uses[op]}
        own = {name for op in block.ops for name in op.results}
        kept = []
        for op in reversed(block.ops):
            op.is_used = not needed.isdisjoint(op.results)
            if op.is_used or op.name != "arith.mulf":
                op.last_uses = list((uses[op] & own) - needed)
                needed |= uses[op]
                kept.append(op)
        block.ops = kept[::-1]


def _is_a_message(op: Op) -> bool:
    is_volatile = op.attributes.get("isVolatile") == "true"
    return is_volatile or (op.name.startswith("tt.atomic") and op.is_used)


def _written_parameters(kernel: Kernel) -> set[int]:
    """It errs on the side of more: whatever enters a loop or a call may come out anywhere."""
    sources = {name: {index} for index, name in enumerate(kernel.body[ENTRY].arguments)}
    written: set[int] = set()

    def sources_of(names: Iterable[str]) -> set[int]:
        return {index for name in names for index in sources.get(name, ())}

    for op in ops_in(kernel.body):
        if op.name in ("tt.store", "tt.atomic_rmw", "tt.atomic_cas"):
            written |= sources_of(op.operands[:1])
        elif op.name != "tt.load":
            entering = sources_of(op.operands)
            written |= entering if op.name == "tt.call" else set()
            inner = [block for region in op.regions for block in region.values()]
            inner += [kernel.body[label] for label, _ in op.successors]
            for name in (name for block in inner for name in block.arguments):
                sources[name] = sources.get(name, set()) | entering
            for name in op.results:
                sources[name] = sources_of(_uses(op))
    return written
