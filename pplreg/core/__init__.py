"""Plain values. They import nothing from the other layers."""
