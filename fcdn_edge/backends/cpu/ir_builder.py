"""Extends llvmlite's IR builder with the addressing, vector and loop operations of the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()

ENTRY_POINT = "entry_point"  # the name of the only function that a module defines

Term = Any  # an i64 value, a Python integer, or a tuple of those, which represents their product


class Emitter(ir.IRBuilder):
    """Builds a module with one void function, whose arguments are all i64.

    Addresses are i64 values too. The memory methods take a `base` address and `offset` terms in
    bytes, which they add as `sum_terms` does.

    Args:
        argument_count: The number of arguments of the function.
        lane_count: The number of elements of the types `int_vector` (i32) and `float_vector`.
    """

    def __init__(self, argument_count: int, lane_count: int = 1) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I64] * argument_count)
        function = ir.Function(ir.Module(), signature, ENTRY_POINT)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.int_vector = ir.VectorType(I32, lane_count)
        self.float_vector = ir.VectorType(F32, lane_count)

    def sum_terms(self, *terms: Term) -> ir.Value:
        """Emit the i64 sum of `terms`, each a value, a Python integer or a tuple of factors."""
        # Integers are folded here, because each emitted instruction adds to the compile time.
        constant = 0
        products = []
        for term in terms:
            factors = term if isinstance(term, tuple) else (term,)
            values = [factor for factor in factors if not isinstance(factor, int)]
            coefficient = math.prod(factor for factor in factors if isinstance(factor, int))
            if values:
                products.append(reduce(self.mul, values + [I64(coefficient)] * (coefficient != 1)))
            else:
                constant += coefficient
        return reduce(self.add, products + [I64(constant)] * (constant != 0 or not products))

    def get_pointer(self, value_type: ir.Type, base: ir.Value, *offset: Term) -> ir.Value:
        """Emit a pointer to the `value_type` at `base + offset`."""
        byte_pointer = self.gep(self.inttoptr(base, I8.as_pointer()), [self.sum_terms(*offset)])
        return self.bitcast(byte_pointer, value_type.as_pointer())

    def load_at(self, value_type: ir.Type, base: ir.Value, *offset: Term) -> ir.Value:
        """Emit an unaligned load of a `value_type` from `base + offset`."""
        return self.load(self.get_pointer(value_type, base, *offset), align=1)

    def store_at(self, value: ir.Value, base: ir.Value, *offset: Term) -> None:
        """Emit an unaligned store of `value` to `base + offset`."""
        self.store(value, self.get_pointer(value.type, base, *offset), align=1)

    def prefetch_at(self, base: ir.Value, *offset: Term) -> None:
        """Emit a prefetch, for reading, of the cache line at `base + offset`."""
        pointer = self.get_pointer(I8, base, *offset)
        # The constants are: read access, locality 2 of 3, data cache.
        self.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def call_intrinsic(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Emit a call of the LLVM intrinsic `name`, and declare it on first use."""
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments)

    def declare_variable(self, initial_value: ir.Value) -> ir.Value:
        """Allocate a stack variable, store `initial_value` in it, and return its pointer."""
        with self.goto_entry_block():
            pointer = self.alloca(initial_value.type)
        self.store(initial_value, pointer)
        return pointer

    def declare_array(self, *shape: int) -> VectorArray:
        """Allocate an uninitialized array of vectors with `shape` on the stack."""
        with self.goto_entry_block():
            pointer = self.alloca(ir.ArrayType(self.int_vector, math.prod(shape)))
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return VectorArray(self, self.ptrtoint(pointer, I64), strides)

    def divide_rounding_up(self, value: ir.Value, divisor: int) -> ir.Value:
        """Emit the ceiling of the nonnegative i64 `value` over `divisor`."""
        return self.udiv(self.sum_terms(value, divisor - 1), I64(divisor))

    def scale_vector(self, vector: ir.Value, factor: int) -> ir.Value:
        """Emit the integer `vector` times `factor`."""
        return self.mul(vector, vector.type(factor))

    def reinterpret_vector(self, vector: ir.Value, element_type: ir.IntType) -> ir.Value:
        """Emit a bitcast of the integer `vector` to a vector of `element_type`."""
        bit_count = vector.type.count * vector.type.element.width
        return self.bitcast(vector, ir.VectorType(element_type, bit_count // element_type.width))

    def shuffle_lanes(self, first: ir.Value, second: ir.Value, indices: Sequence[int]) -> ir.Value:
        """Emit the vector of the lanes at `indices` of `first` and `second` concatenated."""
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(list(indices)))

    def reduce_lanes(self, combine: Callable[..., ir.Value], vector: ir.Value) -> ir.Value:
        """Emit a vector with the reduction of the lanes of `vector` in every lane."""
        lanes = range(vector.type.count)
        for bit in range(len(lanes).bit_length() - 1):
            swapped = self.shuffle_lanes(vector, vector, [lane ^ (1 << bit) for lane in lanes])
            vector = combine(vector, swapped)
        return vector

    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        """Emit a vector with `scalar` in each of its `lane_count` lanes."""
        vector_type = ir.VectorType(scalar.type, self.int_vector.count)
        vector = self.insert_element(vector_type(ir.Undefined), scalar, I32(0))
        return self.shuffle_lanes(vector, vector, [0] * vector_type.count)

    def emit_max(self, left: ir.Value, right: ir.Value, signed: bool = True) -> ir.Value:
        """Emit the elementwise maximum of two integers or integer vectors."""
        compare = self.icmp_signed if signed else self.icmp_unsigned
        return self.select(compare(">", left, right), left, right)

    def emit_min(self, left: ir.Value, right: ir.Value, signed: bool = True) -> ir.Value:
        """Emit the elementwise minimum of two integers or integer vectors."""
        compare = self.icmp_signed if signed else self.icmp_unsigned
        return self.select(compare("<", left, right), left, right)

    def emit_fma(self, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
        """Emit `left * right + addend` for float vectors, with one rounding."""
        name = f"llvm.fma.v{self.float_vector.count}f32"
        return self.call_intrinsic(name, self.float_vector, left, right, addend)

    @contextmanager
    def emit_loop(
        self, start: int | ir.Value, stop: Term, step: int | ir.Value = 1
    ) -> Iterator[ir.Value]:
        """Emit a do-while loop over `range(start, stop, step)`, and yield its i64 index.

        The body runs at least once, even if `start >= stop`.
        """
        counter = self.declare_variable(self.sum_terms(start))
        body_block = self.append_basic_block()
        self.branch(body_block)
        self.position_at_end(body_block)
        index = self.load(counter)
        yield index
        next_index = self.sum_terms(index, step)
        exit_block = self.append_basic_block()
        self.store(next_index, counter)
        has_next = self.icmp_signed("<", next_index, self.sum_terms(stop))
        self.cbranch(has_next, body_block, exit_block)
        self.position_at_end(exit_block)


@dataclass(frozen=True)
class VectorArray:
    """An array of `int_vector` at the i64 `address`. Indexing it emits a load or a store.

    Each of `strides`, in vectors, and each index is an i64 value or a Python integer.
    """

    builder: Emitter
    address: ir.Value
    strides: Sequence[Term]

    def locate_element(self, *indices: Term) -> ir.Value:
        """Emit the address of the element at `indices`. Omitted trailing indices are 0."""
        return self.builder.sum_terms(self.address, *self._list_offsets(indices))

    def __getitem__(self, indices: tuple[Term, ...]) -> ir.Value:
        vector_type = self.builder.int_vector
        return self.builder.load_at(vector_type, self.address, *self._list_offsets(indices))

    def __setitem__(self, indices: tuple[Term, ...], vector: ir.Value) -> None:
        self.builder.store_at(vector, self.address, *self._list_offsets(indices))

    def _list_offsets(self, indices: tuple[Term, ...]) -> list[Term]:
        vector_bytes = 4 * self.builder.int_vector.count
        return [(*factors, vector_bytes) for factors in zip(indices, self.strides, strict=False)]
