"""Several callbacks as one, for configuration files that cannot call a function."""

from collections.abc import Iterable

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_xai.engine.compat import PortableCallback, callbacks_of, replace_callbacks


class Bundle(PortableCallback):
    """Gives its place in the Trainer's list to its members, as the first call is set up."""

    def __init__(self, members: list[Callback]) -> None:
        self.members = members

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        unbundle(trainer)
        for member in self.members:  # Lightning is still going through the list that lacks them
            member.setup(trainer, pl_module, stage)


def members_of(callbacks: Iterable[Callback]) -> list[Callback]:
    """Return callbacks with each bundle's members in its place."""
    return [part for one in callbacks for part in (one.members if isinstance(one, Bundle) else [one])]


def unbundle(trainer: Trainer) -> None:
    """Replace the Trainer's bundles. Any callback of ours may be the first to need their members."""
    if any(isinstance(one, Bundle) for one in callbacks_of(trainer)):
        replace_callbacks(trainer, members_of(callbacks_of(trainer)))
