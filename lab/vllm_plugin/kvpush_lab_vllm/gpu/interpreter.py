"""Makes Triton's interpreter fit to serve requests. It changes no kernel."""

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

FLOATS = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}


def install() -> None:
    _patch_language_once()
    _let_grids_set_arguments()
    interpreter.FunctionRewriter.ast_transformer = _TensorCounters()
    interpreter._convert_float = _convert_float
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype)
    # The interpreter copies each argument's whole storage to the host and back. Ours are there, and NIXL writes to one.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda self, *arguments: None
    # It checks each integer operation for overflow, and then ignores the result.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


class _TensorCounters(interpreter.ASTTransformer):
    """In a compiled kernel a loop's counter is a tensor, and linear attention calls its methods. Here it is an int."""

    def visit_For(self, loop: ast.For) -> Any:
        counter = ast.unparse(loop.target)
        if any(isinstance(node, ast.Attribute) and ast.unparse(node.value) == counter for node in ast.walk(loop)):
            loop.body[:0] = ast.parse(f"{counter} = {counter}").body  # the interpreter makes a tensor at each `=`
        return self.generic_visit(loop)


class _Kept:
    def restore(self) -> None:
        """The language stays patched, because this process never compiles a kernel."""


def _patch_language_once() -> None:
    """The interpreter swaps in its own `triton.language` at each launch and each call in a kernel, which is slow."""
    patch_language, patched = interpreter._patch_lang, set()

    @functools.cache
    def patch_once(kernel: Any) -> _Kept:
        used = frozenset(each for each in kernel.__globals__.values() if each is tl or each is tl.core)
        if used not in patched:
            patched.add(used)
            patch_language(kernel)
        # Linear attention's kernels keep names of their own, such as `exp = tl.exp`, which the swap does not reach.
        names = kernel.__globals__
        names.update({name: getattr(tl, each.__name__) for name, each in names.items() if _is_alias(each)})
        return _Kept()

    interpreter._patch_lang = patch_once


def _is_alias(value: Any) -> bool:
    return inspect.isfunction(value) and tl.core.is_builtin(value) and hasattr(tl, value.__name__)


def _remembering(numpy_type: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The interpreter builds a table of types for each operation."""
    known: dict[str, Any] = {}

    def look_up(triton_type: Any) -> Any:
        if (name := triton_type.scalar.name) not in known:
            known[name] = numpy_type(triton_type)
        return known[name]

    return look_up


def _convert_float(values: Any, source: Any, target: Any, rounding: Any) -> Any:
    """Converts as a GPU does. The interpreter's own version drops the carry when it rounds up to a power of two."""
    converted = torch.from_numpy(np.array(values)).view(FLOATS[source]).to(FLOATS[target])
    return converted.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()


def _let_grids_set_arguments() -> None:
    """vLLM's convolution sets two of its arguments from its grid function. The interpreter would pass them on raw."""
    run = interpreter.InterpretedFunction.run

    def run_converting(self: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
        def converting_grid(arguments: dict[str, Any]) -> Any:
            size = grid(arguments) if callable(grid) else grid
            raw = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
            arguments.update({name: interpreter._implicit_cvt(value) for name, value in raw.items()})
            return size

        return run(self, *args, grid=converting_grid, **kwargs)

    interpreter.InterpretedFunction.run = run_converting
