"""Storage: the connection, the schema, writing rows and reading them."""
