"""What a run starts from: nothing, a run that was cut off, or a model that it trains on."""

from collections.abc import Set
from dataclasses import dataclass, replace

import shardwell as sw
from shardwell_server.training import recipe as recipes
from shardwell_server.training.recipe import Recipe
from shardwell_server.training.trainer import Settings


@dataclass(frozen=True)
class Start:
    """`own` is the checkpoint of the run's name, and `origin` the model in the one `--from`."""

    own: sw.Checkpoint | None = None
    recipe: Recipe | None = None
    origin: str | None = None
    is_of_first_release: bool = False  # a model goes on that has no recipe

    def applied_to(self, settings: Settings, given: Set[str]) -> Settings:
        """A model keeps its shape. `given` are the settings that are not defaults."""
        if (recipe := self.recipe) is None:
            return settings
        for name in given & {"factors", "dtype"}:
            if (had := getattr(recipe, name)) != (value := getattr(settings, name)):
                raise sw.ConflictError(f"the model cannot go on: it had {name} {had}, not {value}")
        if recipe.is_geo != (settings.mode == "geo"):
            was = "with" if recipe.is_geo else "without"
            raise sw.ConflictError(f"the model's tables were made {was} --mode geo: keep to that")
        return replace(settings, factors=recipe.factors, dtype=recipe.dtype)


async def find_start(ps: sw.Client, name: str, origin: str | None, *, resume: bool) -> Start:
    try:
        checkpoints = {each.name: each for each in await ps.checkpoints()}
    except sw.CheckpointError as error:
        if resume or origin or error.code != "no_checkpoint_store":
            raise
        return Start()
    own = checkpoints.get(name)
    if origin is not None and not (resume and own and origin != name):
        model, recipe = await recipes.model_in(ps, checkpoints, recipes.named(checkpoints, origin))
        return Start(own, recipe, model)
    if own is not None and (resume or name in recipes.models_among(await ps.tables())):
        kept = await recipes.recipe_of(ps, own)
        return Start(own, kept, is_of_first_release=kept is None)
    return Start(own)
