"""What runs inside each Python process of a checked command. `startup` comes first."""
