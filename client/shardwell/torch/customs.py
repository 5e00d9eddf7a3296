"""What a user may have added to a module, and would lose if another took its place."""

from torch import Tensor, nn


def custom_part_of(module: nn.Module, kind: type[nn.Module]) -> str | None:
    """Its name, to be used in a message. `kind` is the class whose behaviour is known."""
    if type(module).forward is not kind.forward or "forward" in vars(module):
        return "a forward of its own"
    hooks = (each for name, each in vars(module).items() if name.endswith(_HOOKS))
    return "a hook" if any(hooks) else None


def has_hooks(parameter: Tensor) -> bool:
    """The last is the mark of an optimizer that steps during backward."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks", "_optimizer_classes"
    return any(getattr(parameter, name, None) for name in names)


_HOOKS = "ward_hooks", "ward_pre_hooks"
