"""The element-wise operations on vectors. Each is within a few roundings of NumPy's.

LLVM gets no licence to reorder, so a kernel's bits follow from what is written here.
"""

import math
from collections.abc import Sequence

from gpunet.backend.llvm.ir import Value
from gpunet.backend.llvm.vectors import Vectors

Number = Value | float

_TANH_ABOVE = (1.0, 0.1289703983, 0.00291997294, 1.108806692e-05)
_TANH_BELOW = (1.0, 0.4623025982, 0.02368928698, 0.000234248605, 2.349809944e-07)
_TANH_IS_ONE = 8.0
"""tanh(x) = x * above(x^2) / below(x^2): a minimax fit, to a relative 2.3e-7, that is 1 here."""

_LOG2_HIGH = 355 / 512
"""The leading bits of log(2), whose product with an exponent is exact."""
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_ROUNDER = 1.5 * 2**23
"""Adding it leaves a number's nearest integer in the low bits."""
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_MANTISSA, _EXPONENT_BIAS = 23, 127


class Arithmetic(Vectors):
    def add(self, a: Number, b: Number) -> Value:
        return self._binary("add", a, b)

    def subtract(self, a: Number, b: Number) -> Value:
        return self._binary("sub", a, b)

    def multiply(self, a: Number, b: Number) -> Value:
        return self._binary("mul", a, b)

    def divide(self, a: Number, b: Number) -> Value:
        return self._binary("div", a, b)

    def negative(self, x: Value) -> Value:
        return self.f.pure(x.type, "fneg {}", x)

    def bitwise_and(self, a: Number, b: Number) -> Value:
        return self._binary("and", a, b)

    def bitwise_xor(self, a: Number, b: Number) -> Value:
        return self._binary("xor", a, b)

    def right_shift(self, a: Number, b: Number) -> Value:
        return self._binary("ashr", a, b)

    def multiply_add(self, a: Number, b: Number, c: Number) -> Value:
        if self._vector(a).type == self.ints:
            return self.add(self.multiply(a, b), c)
        return self._call("fmuladd", a, b, c)

    def equal(self, a: Number, b: Number) -> Value:
        return self._compare("oeq" if self._vector(a).type == self.floats else "eq", a, b)

    def greater(self, a: Number, b: Number) -> Value:
        return self._compare("ogt" if self._vector(a).type == self.floats else "sgt", a, b)

    def where(self, condition: Value, a: Number, b: Number) -> Value:
        holds = condition if condition.type == self.flags else self._compare("une", condition, 0.0)
        return self.f.select(holds, self._vector(a), self._vector(b))

    def maximum(self, a: Number, b: Number) -> Value:
        return self._or_nan(self.where(self.greater(b, a), b, a), b)

    def minimum(self, a: Number, b: Number) -> Value:
        return self._or_nan(self.where(self.greater(a, b), b, a), b)

    def sqrt(self, x: Value) -> Value:
        return self._call("sqrt", x)

    def floor(self, x: Value) -> Value:
        return self._call("floor", x)

    def astype(self, x: Value, dtype: str) -> Value:
        x, kind = self._vector(x), self.ints if dtype == "int32" else self.floats
        return (
            x
            if x.type == kind
            else self.convert("fptosi" if dtype == "int32" else "sitofp", x, kind)
        )

    def tanh(self, x: Value, inner: float = 1.0, outer: float = 1.0) -> Value:
        """outer * tanh(inner * x). Both factors go into the coefficients, and cost nothing."""
        x = self.minimum(self.maximum(x, -_TANH_IS_ONE / inner), _TANH_IS_ONE / inner)
        above, below = (
            [c * inner ** (2 * n) for n, c in enumerate(each)]
            for each in (_TANH_ABOVE, _TANH_BELOW)
        )
        square = self.multiply(x, x)
        return self.divide(
            self.multiply(
                x, self._polynomial([c * inner * outer / below[-1] for c in above], square)
            ),
            self._polynomial(
                [c / below[-1] for c in below], square
            ),  # which starts with an addition
        )

    def exp(self, x: Value) -> Value:
        """2^n * exp(rest), with 2^n in two factors so that it may overflow and underflow."""
        x = self.minimum(self.maximum(x, -104.0), 89.0)
        rounded = self.multiply_add(x, 1 / math.log(2), _ROUNDER)
        n = self.subtract(rounded, _ROUNDER)
        rest = self.multiply_add(n, -_LOG2_LOW, self.multiply_add(n, -_LOG2_HIGH, x))
        result = self._polynomial([1 / math.factorial(k) for k in range(8)], rest)
        exponent = self.subtract(self._bits(rounded), _ROUNDER_BITS)
        half = self._binary("ashr", exponent, 1)
        for part in (half, self.subtract(exponent, half)):
            power = self._binary("shl", self.add(part, _EXPONENT_BIAS), _MANTISSA)
            result = self.multiply(result, self.convert("bitcast", power, self.floats))
        return result

    def log(self, x: Value) -> Value:
        """n * log(2) + 2 * atanh((m - 1) / (m + 1)), for x = 2^n * m with m near 1."""
        n = self._binary("ashr", self.subtract(self._bits(x), _SQRT_HALF_BITS), _MANTISSA)
        bits = self.subtract(self._bits(x), self._binary("shl", n, _MANTISSA))
        m = self.convert("bitcast", bits, self.floats)
        z = self.divide(self.subtract(m, 1.0), self.add(m, 1.0))
        series = self._polynomial([2 / k for k in (1, 3, 5, 7, 9)], self.multiply(z, z))
        result = self.multiply_add(self.astype(n, "float"), math.log(2), self.multiply(z, series))
        edge = self.where(self.equal(x, 0.0), -math.inf, math.nan)
        return self.where(
            self.greater(x, 0.0), self.where(self.equal(x, math.inf), x, result), edge
        )

    def byte(self, words: Value, number: int) -> Value:
        """One of each word's four bytes, as a float."""
        return self.astype(
            self._binary("and", self._binary("lshr", words, 8 * number), 255), "float"
        )

    def _vector(self, x: Number) -> Value:
        """A comparison's result counts as 0 or 1."""
        if not isinstance(x, Value):
            return self.constant(x)
        return self.where(x, 1.0, 0.0) if x.type == self.flags else x

    def _bits(self, x: Value) -> Value:
        return self.convert("bitcast", x, self.ints)

    def _or_nan(self, result: Value, x: Number) -> Value:
        """A comparison drops a NaN on one of its sides. All bits set are a NaN too."""
        if not isinstance(x, Value) or x.function is None:
            return result
        mask = self.convert("sext", self._compare("uno", x, x), self.ints)
        return self.convert("bitcast", self._binary("or", self._bits(result), mask), self.floats)

    def _polynomial(self, coefficients: Sequence[float], x: Value) -> Value:
        result = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, coefficient)
        return result

    def _binary(self, op: str, a: Number, b: Number) -> Value:
        a, b = self._vector(a), self._vector(b)
        return self.f.pure(a.type, f"{'f' * (a.type == self.floats)}{op} {{}}, {{.name}}", a, b)

    def _compare(self, test: str, a: Number, b: Number) -> Value:
        a, b = self._vector(a), self._vector(b)
        op = "fcmp" if a.type == self.floats else "icmp"
        return self.f.pure(self.flags, f"{op} {test} {{}}, {{.name}}", a, b)

    def _call(self, name: str, *numbers: Number) -> Value:
        operands = list(map(self._vector, numbers))
        template = self.f.intrinsic(self.floats, f"{name}.v{self.lanes}f32", *operands)
        return self.f.pure(self.floats, template, *operands)
