"""What a user may have added to a module, and would lose if another took its place."""

from torch import nn

from shardwell.torch.lookups.joint import JointLookups


def custom_part_of(module: nn.Module, kind: type[nn.Module]) -> str | None:
    """Its name, to be used in a message. `kind` is the class whose behaviour is known."""
    if type(module).forward is not kind.forward or "forward" in vars(module):
        return "a forward of its own"
    hooks = (each for name, each in vars(module).items() if name.endswith(_HOOKS))
    is_custom = any(not JointLookups.owns(hook) for own in hooks for hook in own.values())
    return "a hook" if is_custom else None


_HOOKS = "ward_hooks", "ward_pre_hooks"
