"""The text and HTML representations of a result, for terminals and notebooks."""

import abc
import html
from typing import Any, ClassVar

import pandas as pd

from jaxsel.errors import format_name_list


class DisplayMixin(abc.ABC):
    """A title, notes and tables, which pandas writes with the ``table_style``."""

    title: ClassVar[str]
    table_style: ClassVar[dict[str, Any]] = {"float_format": "{:.4g}".format, "max_rows": 40}

    @abc.abstractmethod
    def notes(self) -> list[str]:
        """Return the sentences that precede the table."""

    @abc.abstractmethod
    def get_selected_summary(self) -> pd.DataFrame:
        """Return the table to show."""

    def get_leading_tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables that precede it, by title. A cell may hold a list of names."""
        return {}

    def __repr__(self) -> str:
        leading = [x.to_string(**self.table_style) for x in self._format_leading_tables()]
        table = self.get_selected_summary().to_string(**self.table_style)
        return "\n\n".join(["\n".join([self.title, *self.notes()]), *leading, table])

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(html.escape, self.notes()))
        tables = [*self._format_leading_tables(), self.get_selected_summary()]
        table = "".join(x.to_html(**self.table_style) for x in tables)
        # These classes stop a notebook from typesetting dollar signs in users' names.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{opening}<b>{self.title}</b><p>{notes}</p>{table}</div>"

    def _format_leading_tables(self) -> list[pd.DataFrame]:
        return [
            table.map(lambda cell: format_name_list(cell) if isinstance(cell, list) else cell)
            for table in self.get_leading_tables().values()
        ]
