"""Gives compiled functions Inductor's numerics, while their ops still reach the hook one by one."""
