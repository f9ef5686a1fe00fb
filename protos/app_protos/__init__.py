"""The `.proto` files, their generated code, and what both ends of a wire must agree on."""
