"""A source of weights, with what the model's own modules can make of it: experts from dense layers, say."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from imoe.layers.conversion import Conversion


def shape_in(source: Mapping[str, Tensor], name: str) -> tuple[int, ...]:
    """The shape of a tensor, without reading it if the source can tell."""
    return tuple(source.shape(name) if hasattr(source, 'shape') else source[name].shape)


class Converted(Mapping[str, Tensor]):
    """``source``, where the results of the modules' ``conversions`` replace what they are made from.

    Attributes:
        recipes: By the model's names.
    """

    def __init__(self, source: Mapping[str, Tensor], model: nn.Module) -> None:
        self._source, self._offered = source, dict.fromkeys(source)
        self.recipes: dict[str, Conversion] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, module in model.named_modules():
            if hasattr(module, 'conversions'):
                self._ask(module, f'{name}.' if name else '')
        used = {name for recipe in self.recipes.values() for name in recipe.sources}
        self._names = dict.fromkeys([*(name for name in self._offered if name not in used), *self.recipes])

    def _ask(self, module: nn.Module, prefix: str) -> None:
        def offered(name: str) -> tuple[int, ...] | None:
            return shape_in(self._source, prefix + name) if prefix + name in self._offered else None

        for name, recipe in module.conversions(offered).items():  # type: ignore[operator]
            self.recipes[prefix + name] = recipe._replace(sources=[prefix + part for part in recipe.sources])
            self._shapes[prefix + name] = tuple(module.get_parameter(name).shape)

    def __getitem__(self, name: str) -> Tensor:
        if (recipe := self.recipes.get(name)) is None:
            return self._source[name]
        return recipe.make(*(self._source[part] for part in recipe.sources))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name] if name in self.recipes else shape_in(self._source, name)
