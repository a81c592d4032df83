"""Small random models of many architectures, made from tables. They have the same bytes on every machine."""
