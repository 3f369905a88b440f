"""Compare 64 bytes at once. LLVM emits the widest vector instructions that the CPU has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

MASK_BYTES = 64


@intrinsic
def match_byte_range(typing_context: Any, data: Any, offset: Any, first: Any, count: Any) -> Any:
    """Return a uint64 in which bit i is set if `data[offset + i]` is one of the `count` values from `first`.

    `data` is a contiguous uint8 array, and must have MASK_BYTES bytes from `offset`. `count` is below 256.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(ir.IntType(8), MASK_BYTES)

        def broadcast_value(value: Any) -> Any:
            lane = builder.insert_element(
                vector_type(ir.Undefined), builder.trunc(value, ir.IntType(8)), ir.IntType(32)(0)
            )
            return builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), MASK_BYTES)(None))

        start = builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])
        values = builder.load(builder.bitcast(start, vector_type.as_pointer()), align=1)
        differences = builder.sub(values, broadcast_value(arguments[2]))
        matches = builder.icmp_unsigned("<", differences, broadcast_value(arguments[3]))
        return builder.bitcast(matches, ir.IntType(64))

    return types.uint64(data, types.int64, types.int64, types.int64), generate_code
