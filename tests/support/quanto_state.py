import inspect
import sys

import optimum.quanto.tensor.weights.awq
import optimum.quanto.tensor.weights.marlin
import optimum.quanto.tensor.weights.tinygemm


def quanto_state():
    """The identity of every function, method and function body in quanto."""
    state = {}
    for module in [module for name, module in sys.modules.items() if name.startswith(optimum.quanto.__name__)]:
        classes = [value for value in vars(module).values() if inspect.isclass(value)]
        for owner in [module, *(cls for cls in classes if cls.__module__ == module.__name__)]:
            for name, value in vars(owner).items():
                if inspect.isroutine(value):
                    state[module.__name__, owner.__name__, name] = id(value), id(getattr(value, "__code__", None))
    return state
