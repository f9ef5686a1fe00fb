"""What the front and workers share: the `.proto` files, their generated code, and other formats."""
