"""The generated tables of limits.md say what the optimizers do."""

from docs import limit_tables


def test_the_limit_tables_are_fresh():
    page = limit_tables.PAGE.read_text(encoding="utf-8")
    assert limit_tables.updated(page) == page, "run: python docs/limit_tables.py"
