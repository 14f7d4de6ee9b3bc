"""The step that finds the types of the columns that `--keep` carries along."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlmprep.errors import DataError, RowError
from vlmprep.run.steps import BatchStep, Context, Row


@dataclass(frozen=True)
class TypeKeptColumns(BatchStep):
    """Widens each kept column's type to hold the rows' values. A value that no one type can hold ends the run."""

    names: tuple[str, ...]

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        kept = [(row.samples[0] if row.samples else row.chat).kept or {} for row in batch]
        for name in self.names:
            values = [own.get(name) for own in kept]
            try:
                context.contents.kept.widen(name, values, context.declared_types.get(name))
            except ValueError:  # Go through them one by one, to find the row at fault.
                for row, value in zip(batch, values, strict=True):
                    try:
                        context.contents.kept.widen(name, [value], context.declared_types.get(name))
                    except ValueError as error:
                        raise DataError(f"{context.file} row {row.number}: {error}") from None
        return iter([None] * len(batch))
