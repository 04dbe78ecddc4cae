"""All SQL: the schema and its migrations, writing, roll-ups and reading."""
