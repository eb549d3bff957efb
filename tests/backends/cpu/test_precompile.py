"""`devices --warm` must cover every kernel: a process may be unable to compile a missing one."""

import ast

from gpuweights.backends.cpu.precompile import list_kernel_specs
from gpuweights.jit.loader import KERNEL_DIRECTORIES
from tests.support.environment import ROOT


def test_kernel_specs_match_the_factories():
    """A factory is a public function that returns `Callable[..., int]`."""
    factories = {
        (f"{path.stem}.{node.name}", len(node.args.args))
        for directory in KERNEL_DIRECTORIES
        for path in (ROOT / "gpuweights" / directory).glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef)
        and not node.name.startswith("_")
        and ast.unparse(node.returns) == "Callable[..., int]"
    }
    assert {(name, len(parameters)) for name, parameters in list_kernel_specs()} == factories
