"""The intermediate representation: immutable data that every other layer reads."""
