"""Recognizes the classes that mmgp registers with quanto when it is imported."""


def is_its_class(cls: type) -> bool:
    """Tell whether a class is one of those that mmgp registers with quanto, for Linear and Embedding, on import."""
    return cls.__module__.startswith("mmgp.")


def scales_its_output(module: object) -> bool:
    """Tell whether a module is mmgp's stand-in for a scaled embedding, whose own class it has dropped."""
    return is_its_class(type(module)) and getattr(module, "embed_scale", None) is not None
