"""Starting the agent's commands: with their variables, and in an OS sandbox if the turn asks."""

from harness_embedded._shell._shell import Shell, open_shell, sandbox_problem_here

__all__ = ["Shell", "open_shell", "sandbox_problem_here"]
