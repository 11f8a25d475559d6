"""Tables of variants, to which a module adds itself."""

from typing import Any, TypeVar

from conformal_stats.errors import check_choice

T = TypeVar("T")


class Registry(dict[str, T]):
    """The variants that one argument can name. Messages list the `usual` ones first."""

    def __init__(self, argument: str, usual: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.argument = argument
        self._usual = usual

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys([*self._usual, *self]) if name in self]

    def register(self, variant: Any) -> Any:
        """Add a variant under its `name`. This can decorate a class."""
        self[variant.name] = variant
        return variant

    def named(self, name: object) -> T:
        """Look up what a user typed, or raise an error that lists the choices."""
        return self[check_choice(self.argument, name, self.names)]
